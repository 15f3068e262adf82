import copy
import pickle
import subprocess
import sys

import pytest

from tokenmill import NestedMap


def test_keys_are_attributes():
    batch = NestedMap(a=[1])
    batch.b = 2
    assert batch.a is batch["a"]
    del batch.a
    assert batch == {"b": 2}
    assert "b" in dir(batch)


def test_a_missing_key_names_those_there_are():
    with pytest.raises(AttributeError, match=r"no key 'labels'\. Its keys: targets"):
        _ = NestedMap(targets=1).labels
    with pytest.raises(AttributeError, match="no key 'a'"):
        del NestedMap().a


def test_an_attribute_that_a_method_would_hide_is_refused():
    with pytest.raises(AttributeError, match=r"\['items'\]"):
        NestedMap().items = 3


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, NestedMap.copy, lambda value: pickle.loads(pickle.dumps(value))],
)
def test_copies_keep_the_type(duplicate):
    original = NestedMap(a=1, inner=NestedMap(b=2))
    twin = duplicate(original)
    twin.a = 5
    assert (type(twin), twin.inner.b, original.a) == (NestedMap, 2, 1)


def test_torch_looks_inside():
    import torch
    from torch.utils import _pytree
    from torch.utils.data import default_collate

    batch = NestedMap(a=torch.ones(2), inner=NestedMap(b=torch.zeros(2)))
    assert _pytree.tree_map(lambda x: x + 1, batch).inner.b.tolist() == [1, 1]
    paths = [_pytree.keystr(path) for path, _ in _pytree.tree_leaves_with_path(batch)]
    assert paths == ["['a']", "['inner']['b']"]
    assert default_collate([batch] * 3).inner.b.shape == (3, 2)


def test_it_does_not_import_torch():
    code = "import sys, tokenmill as tm; tm.NestedMap(a=1); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
