from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.core.config_text import parse_overrides, read_overrides, to_text
from tokenmill.core.errors import ConfigError
from tokenmill.core.overrides import override
from tokenmill.core.text import printable


@dataclass(frozen=True, kw_only=True)
class Part:
    width: int = 4


@dataclass(frozen=True, kw_only=True)
class Root:
    name: str | None = None
    limit: int | None = None
    fast: bool = False
    words: tuple[str, ...] = ()
    parts: tuple[Part, ...] = (Part(), Part())
    extra: Part | None = None
    weights: dict[str, float] = field(default_factory=lambda: {"a": 1.0})


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        (
            " limit : 3 ;; name: a:b\n# limit: 4\n\nfast:True",
            {"limit": 3, "name": "a:b", "fast": 1},
        ),
        ("limit:1;limit:2", {"limit": 2}),
        ("name:'a;b';limit:1", {"name": "a;b", "limit": 1}),
        ('name:"two\nlines"', {"name": "two\nlines"}),
        ("name:'none'", {"name": "none"}),
        ("name:it's;limit:1", {"name": "it's", "limit": 1}),
        (r"name:'\d\''", {"name": "\\d'"}),
        ("words:['a;b', \"c\"];limit:1", {"words": ("a;b", "c"), "limit": 1}),
        ("parts[1].width:9", {"parts": (Part(), Part(width=9))}),
        ("parts[2].width:9", {"parts": (Part(), Part(), Part(width=9))}),
        ("parts[1].width:9;parts:[]", {"parts": ()}),
        ("extra.width:2", {"extra": Part(width=2)}),
        ("weights.b:2", {"weights": {"a": 1.0, "b": 2.0}}),
        ("weights:{'c': 3}", {"weights": {"c": 3.0}}),
    ],
)
def test_lingvos_syntax(text, changes):
    assert override(Root(), text) == Root(**changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fast:0", "true or false"),
        ("fast:no", "true or false"),
        ("limit:'3'", "whole number"),
        ("limit:1\nfast", "line 2"),
        ("name:'open;limit:1", "quote"),
        ("words:[str(1)]", "JSON list"),
        ("words:" + "[" * 5000, "JSON list"),
        ("parts[5].width:1", "has 2 items"),
        ("parts.length:3", "Make them agree"),
        ("parts[0].widht:1", r"Did you mean parts\[0\]\.width"),
        ("extra.widht:1", r"Did you mean extra\.width"),
        ("limit.x:1", "no key 'limit.x'"),
        ("parts[-1].width:1", "not a path"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_entries_are_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        override(Root(), text)


def test_a_file_has_one_entry_to_a_line(tmp_path):
    path = tmp_path / "changes.txt"
    path.write_bytes(b"\xef\xbb\xbf# one; two\rname : a;b\r\nlimit = 3\r\n")
    assert override(Root(), read_overrides(path)) == Root(name="a;b", limit=3)
    path.write_text("limit : 3\nfast\n")
    with pytest.raises(ConfigError, match=r"changes\.txt, line 2"):
        read_overrides(path)


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.none() | st.text(), st.lists(st.text()), st.lists(st.integers(), max_size=12))
def test_the_printed_text_form_loads_back(name, words, widths):
    config = Root(name=name, words=tuple(words), parts=tuple(Part(width=x) for x in widths))
    assert override(Root(), parse_overrides(printable(to_text(config)))) == config
