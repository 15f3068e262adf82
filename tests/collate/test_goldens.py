"""fastNLP's recorded cases, with its traps put right."""

import json

import numpy as np
import pytest
import torch
from support import GOLDEN

import tokenmill as tm

CASES = json.loads((GOLDEN / "fastnlp" / "collate.json").read_text())["cases"]


def decoded(value):
    if isinstance(value, list):
        return list(map(decoded, value))
    if not isinstance(value, dict):
        return value
    if "$tuple" in value:
        return tuple(decoded(value["$tuple"]))
    if "$array" in value:
        array = np.array(value["data"], value["dtype"]).reshape(value["shape"])
        return torch.from_numpy(array) if value["$array"] == "torch" else array[()]
    return {key: decoded(item) for key, item in value.items()}


def described(value):
    """Equal only if types, dtypes, shapes, values and the order of keys are."""
    if isinstance(value, dict):
        return dict, [(key, described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(described, value))
    if hasattr(value, "dtype"):
        return type(value), value.dtype, value.shape, value.tolist()
    return type(value), value


def as_field(name):
    return tuple(name) if isinstance(name, list) else name


def collate(case):
    collator = tm.Collator(case["backend"])
    for setting in map(dict, case["settings"]):
        operation = setting.pop("op")
        if operation == "set_pad":
            if "pad_fn" in setting:
                setting["pad_fn"] = lambda values: list(map(len, values))
            collator.set_pad(as_field(setting.pop("field")), **setting)
        elif operation == "set_ignore":
            collator.set_ignore(*map(as_field, setting["fields"]))
        else:
            collator.set_backend(setting["backend"])
    for batch in case.get("earlier", []):
        collator(decoded(batch))
    return collator(decoded(case["batch"]))


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_a_recorded_case(case):
    if "$error" not in (case["expected"] if isinstance(case["expected"], dict) else ()):
        assert described(collate(case)) == described(decoded(case["expected"]))
        return
    with pytest.raises(tm.TokenmillError) as raised:
        collate(case)
    assert all(word in str(raised.value) for word in case["expected"]["$error"])
