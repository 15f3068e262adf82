import pytest

from tokenmill import NestedMap
from tokenmill.core.errors import ConfigError


def tree():
    return NestedMap(z=(1, 2), a={"b": [NestedMap(c=3), 4]}, m=5)


def test_leaves_come_in_sorted_order_and_pack_back():
    assert tree().flatten_items() == [("a.b[0].c", 3), ("a.b[1]", 4), ("m", 5), ("z", (1, 2))]
    assert tree().pack(tree().flatten()) == tree()
    assert tree().pack("wxyz").a["b"][0].c == "w"
    with pytest.raises(ConfigError, match="4 leaves"):
        tree().pack([1])


def test_transform_and_filter():
    assert tree().transform(str).flatten() == ["3", "4", "5", "(1, 2)"]
    assert tree().filter(lambda path, value: value == 4) == {"a": {"b": [4]}}
    assert tree().filter(lambda path, value: path == "q") == {}


def test_paths():
    found = tree()
    found.set_path("a.b[2].d[0]", 7)
    found.set_path("m", 6)
    assert (found.a["b"][2].d, found.m, found.get_path("a.b[0].c")) == ([7], 6, 3)
    for path in ("a.b[9]", "m.x", "a[0]", "a.b.c", "new[1]"):
        with pytest.raises(ConfigError):
            found.get_path(path)
        with pytest.raises(ConfigError, match="does not fit"):
            found.set_path(path, 0)
    assert "new" not in found


def test_structure_union_and_copy():
    first = tree()
    assert first.same_structure(first.transform(str))
    assert not first.same_structure({**first, "m": [5]})
    assert first.union({"a": {"b": [{"e": 0}]}, "m": 9}).flatten() == [3, 0, 4, 9, (1, 2)]
    copy = first.copy_structure()
    copy.a["b"].clear()
    assert (first, copy.z is first.z) == (tree(), True)
