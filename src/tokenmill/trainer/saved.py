"""Nested state as a folder that holds data only: `state.json`, and `arrays.npz` beside it."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import (
    atomic_folder,
    discard_folder,
    read_json,
    storage_errors,
    sync_folder,
    write_json,
)
from tokenmill.core.formats import upgrade
from tokenmill.runs.checkpoints import Checkpoints
from tokenmill.trainer.drivers.base import Framework

_FORMAT = "tokenmill trainer"
_VERSION = 1
_STATE, _ARRAYS = "state.json", "arrays.npz"


def write_state(folder: Path, state: Mapping[str, Any], driver: Framework) -> None:
    """After a kill, `read_state` finds all of the old state or all of the new."""
    folder = folder.resolve()
    with storage_errors(folder):
        if folder.exists() and set(os.listdir(folder)) not in (set(), {_STATE, _ARRAYS}):
            raise ConfigError(f"{folder} holds other files, which saving would lose. Name another.")
        arrays: dict[str, Any] = {}
        tree = _encoded(state, arrays, driver)
        successor = _successor(folder)
        if successor.exists() and not folder.exists():
            successor.rename(folder)
        discard_folder(successor)
        with atomic_folder(successor) as partial:
            np.savez(partial / _ARRAYS, **arrays)
            header = {"format": _FORMAT, "version": _VERSION, "driver": driver.name}
            write_json(partial / _STATE, {**header, "state": tree})
        discard_folder(folder)
        successor.rename(folder)
        sync_folder(folder.parent)


def read_state(folder: Path, driver: Framework) -> dict[str, Any]:
    """The state in `folder`, or in the newest of its `step-` folders."""
    if steps := Checkpoints(folder).steps():
        folder = Checkpoints(folder).folder(steps[-1])
    elif not folder.exists():
        folder = _successor(folder) if _successor(folder).exists() else folder
    if not (folder / _STATE).exists():
        raise DataError(f"{folder} holds no checkpoint. Check the path.")
    data = read_json(folder / _STATE)
    if not isinstance(data, dict) or data.get("format") != _FORMAT:
        raise DataError(f"{folder} was not saved by a Trainer. Check the path.")
    data = upgrade(data, folder, version=_VERSION)
    if data.get("driver") != driver.name:
        raise DataError(f"{folder} holds a {data.get('driver')} model. Load it in that framework.")
    try:
        with open(folder / _ARRAYS, "rb") as file, np.load(file, allow_pickle=False) as arrays:
            return _decoded(data["state"], arrays, driver)
    except (OSError, EOFError, ValueError, KeyError, TypeError, BadZipFile) as error:
        raise DataError(f"{folder} is damaged ({error}). Use another checkpoint.") from None


def _successor(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.next")


def _encoded(value: Any, arrays: dict[str, Any], driver: Framework) -> Any:
    """JSON, in which an object with one key stands for what JSON lacks."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        pairs = [_encoded(list(pair), arrays, driver) for pair in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        items = [_encoded(item, arrays, driver) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    name = str(len(arrays))
    if isinstance(value, driver.tensor_type):
        arrays[name], dtype = driver.to_array(value)
        return {"tensor": [name, dtype]}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        arrays[name] = value
        return {"array": name}
    raise ConfigError(
        f"A checkpoint holds data only, so it cannot hold a {type(value).__name__}. "
        "Keep the state in numbers, strings, lists, dicts, arrays and tensors."
    )


def _decoded(node: Any, arrays: Any, driver: Framework) -> Any:
    if isinstance(node, list):
        return [_decoded(item, arrays, driver) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "tensor":
        return driver.from_array(arrays[content[0]], content[1])
    if kind == "array":
        return arrays[content]
    makers: dict[str, Any] = {
        "float": float,
        "tuple": tuple,
        "dict": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
    }
    return makers[kind](_decoded(content, arrays, driver))
