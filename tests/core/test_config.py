import json
from dataclasses import FrozenInstanceError, dataclass, field
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.core.config import diff, from_data, kind, load_config, save_config, to_data
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.overrides import override


@dataclass(frozen=True, kw_only=True)
class Shape:
    width: int = 4


@kind("test-grid")
@dataclass(frozen=True, kw_only=True)
class Grid(Shape):
    cells: int = 2

    def __post_init__(self):
        if self.width % self.cells:
            raise ConfigError("cells must divide width")


@dataclass(frozen=True, kw_only=True)
class Root:
    name: str = "x"
    rate: float = 0.5
    limit: int | None = None
    fast: bool = False
    mode: Literal["a", "b"] = "a"
    bounds: tuple[int, ...] = ()
    shape: Shape = field(default_factory=Grid)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("name", "12", "12"),
        ("name", "none", "none"),
        ("name", "a=b", "a=b"),
        ("rate", "1", 1.0),
        ("rate", "3e-4", 0.0003),
        ("limit", "10_000", 10000),
        ("limit", "None", None),
        ("fast", "True", True),
        ("fast", "false", False),
        ("mode", "b", "b"),
        ("bounds", "[8, 4]", (8, 4)),
    ],
)
def test_text_is_read_by_the_annotation(key, text, value):
    found = getattr(override(Root(), [f"{key}={text}"]), key)
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["limit=1.5"], "limit is '1.5'. Give a whole number or none"),
        (["limit=2*3"], "Give a whole number"),
        ({"limit": True}, "Give a whole number"),
        (["rate=nan"], "Give a finite number"),
        (["fast=0"], "Give true or false"),
        (["mode=c"], "one of a, b"),
        (['bounds=[1, "x"]'], r"bounds\[1\] is 'x'"),
        (["shape.widht=8"], r"Did you mean shape\.width"),
        (["cells=8"], r"Did you mean shape\.cells"),
        (["shape=8"], "It is a section"),
        (["shape.kind=x"], "'x' is unknown"),
        (["limit"], "KEY=VALUE"),
        (["shape.cells=3"], "cells must divide width"),
    ],
)
def test_a_bad_override_names_the_key_and_the_fix(overrides, message):
    with pytest.raises(ConfigError, match=message):
        override(Root(), overrides)


def test_overrides_are_checked_together_and_the_last_wins():
    changed = override(Root(), ["shape.cells=3", "shape.width=5", "shape.width=9"])
    assert changed.shape == Grid(width=9, cells=3)
    assert diff(Root(), changed) == {"shape.cells": (2, 3), "shape.width": (4, 9)}


def test_a_config_is_frozen_at_every_level():
    config = override(Root(), ["shape.width=8", "bounds=[1, 2]"])
    with pytest.raises(FrozenInstanceError):
        config.shape.width = 6
    with pytest.raises(TypeError):
        config.bounds[0] = 3


def test_a_path_serves_as_text():
    assert override(Root(), {"name": Path("a/b")}).name == "a/b"


@settings(deadline=None, derandomize=True, max_examples=40)
@given(st.text(), st.floats(allow_nan=False, allow_infinity=False), st.lists(st.integers()))
def test_a_config_survives_json(name, rate, bounds):
    config = Root(name=name, rate=rate, bounds=tuple(bounds), shape=Grid(cells=4))
    assert from_data(Root, json.loads(json.dumps(to_data(config)))) == config


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade"),
        ({"format": "other"}, "not a test file"),
        ({"shape": {"kind": "os.system"}}, "kind 'os.system' is unknown"),
        ({"rat": 1}, "Did you mean rate"),
    ],
)
def test_a_file_of_another_form_is_refused(tmp_path, change, message):
    path = tmp_path / "config.json"
    save_config(path, Root(), format="test", version=1)
    assert load_config(path, Root, format="test", version=1) == Root()
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(DataError, match=message):
        load_config(path, Root, format="test", version=1)
