import json
from dataclasses import dataclass

import pytest

from tokenmill.core.config import load_config
from tokenmill.core.errors import DataError
from tokenmill.core.formats import StateFormat, upgrade, upgrade_json


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "x.json is not a toy file"),
        ({"format": "other", "version": 2}, "x.json is not a toy file"),
        ({"format": "toy", "version": 2}, "x.json has version 2, .* reads 1. Upgrade tokenmill"),
        ({"format": "toy"}, "x.json is damaged: it has version None"),
        ({"format": "toy", "version": "1"}, "damaged: it has version '1'"),
        ({"format": "toy", "version": True}, "damaged: it has version True"),
        ({"format": "toy", "version": 0}, "damaged: it has version 0"),
    ],
)
def test_only_our_format_and_version_pass(data: object, message: str) -> None:
    upgrade({"format": "toy", "version": 1}, "x.json", format="toy", version=1)
    with pytest.raises(DataError, match=message):
        upgrade(data, "x.json", format="toy", version=1)


@dataclass(frozen=True)
class Toy:
    max_tokens: int


def rename_the_length(data):
    data["sizes"]["pairs"] = data["sizes"].pop("length")
    return data


def count_tokens(data):
    return {"format": data["format"], "max_tokens": 2 * data["sizes"]["pairs"]}


VERSION_3 = {"version": 3, "migrations": {1: rename_the_length, 2: count_tokens}}


@pytest.mark.parametrize(
    "fields",
    [
        {"version": 1, "sizes": {"length": 4}},
        {"version": 2, "sizes": {"pairs": 4}},
        {"version": 3, "max_tokens": 8},
    ],
)
def test_every_earlier_version_is_migrated_and_left_as_it_was(tmp_path, fields):
    data, path = {"format": "toy", **fields}, tmp_path / "x.json"
    path.write_text(text := json.dumps(data))
    current = {"format": "toy", "version": 3, "max_tokens": 8}
    assert upgrade(data, path, **VERSION_3) == current
    assert json.loads(upgrade_json(text.encode(), path, **VERSION_3)) == current
    assert load_config(path, Toy, format="toy", **VERSION_3) == Toy(8)
    checked = []
    state = StateFormat(owner="toy", saved_by="Toy.state_dict()", **VERSION_3)
    assert state.parse(data, Toy, checked.append) == Toy(8) and checked == [current]
    assert json.dumps(data) == path.read_text() == text


def test_an_earlier_version_is_called_damaged_only_if_it_is():
    with pytest.raises(DataError, match=r"x\.json is damaged: .* version 1 .*'sizes'"):
        upgrade({"version": 1}, "x.json", **VERSION_3)
    with pytest.raises(DataError, match=r"has version 1, .* reads 2\. Use the release that wrote"):
        upgrade({"version": 1}, "x.json", version=2)
