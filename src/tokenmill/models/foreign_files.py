"""Finds and reads the files of other projects' checkpoints, running none of their code."""

from __future__ import annotations

import argparse
import os
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError, DataError, did_you_mean, hub_refusal
from tokenmill.core.files import read_json, storage_errors
from tokenmill.models.storage import read_tensors

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # In the order of preference.
_SMALL_FILES = ["*.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken", "chat_template.jinja"]


def download(name: str, *, weights: bool, revision: str | None = None) -> Path:
    """The folder of a hub model, with its config and, if asked, its tokenizer and weights."""
    if name.startswith(".") or not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name):
        raise DataError(f"there is no folder {name}. Check the path.")
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
        for file in _WEIGHT_FILES if weights else ():
            patterns = [file, file.replace(".", "-*-of-*."), *_SMALL_FILES]
            snapshot_download(
                name, revision=folder.name, allow_patterns=patterns, ignore_patterns="*/*"
            )
            if _weight_file(folder):
                break
    except Exception as error:  # The library lets its HTTP client's errors through.
        if "/" in name and (local := Path(name).parent).is_dir():
            beside = [str(each) for each in local.iterdir() if each.is_dir()]
            if beside:
                raise ConfigError(
                    f"{name} is no folder, and the Hugging Face hub did not give it. "
                    + did_you_mean(name, beside)
                ) from None
        raise hub_refusal(name, "is not a run folder or any other", error) from None
    return folder


def _weight_file(folder: Path) -> Path | None:
    paths = (folder / f"{name}{end}" for name in _WEIGHT_FILES for end in ("", ".index.json"))
    return next((path for path in paths if path.is_file()), None)


def weight_files(folder: Path) -> list[Path]:
    """Those of a Hugging Face folder: one file, or its shards."""
    if (path := _weight_file(folder)) is None:
        raise DataError(f"{folder} holds neither {' nor '.join(_WEIGHT_FILES)}. Copy it again.")
    return _shards(path) if path.suffix == ".json" else [path]


def read_hub_weights(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in weight_files(folder):
        is_pickle = file.suffix != ".safetensors"
        part = only_tensors(read_torch_file(file), file) if is_pickle else read_tensors(file)
        if twice := sorted(tensors.keys() & part.keys()):
            raise DataError(f"{file} and another shard both hold {twice[0]}. Copy them again.")
        tensors |= part
    return tensors


def _shards(index: Path) -> list[Path]:
    content = read_json(index)
    places = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(places, dict) or any(
        not isinstance(name, str) or Path(name).name != name for name in places.values()
    ):
        raise DataError(f"{index} has no weight_map of files beside it. Copy it again.")
    return [index.with_name(name) for name in sorted(set(places.values()))]


class _Ignored:
    """Stands in for an object of the original's optimizer, which is of no use to us."""


def _inert_types() -> list[Any]:
    """What the original GLM saves beside its tensors: random states, flags and a loss scale."""
    rebuild = np.empty(0).__reduce__()[0]
    scalers = ("LossScaler", "DynamicLossScaler")
    homes = ("fp16.loss_scaler", "deepspeed.runtime.fp16.loss_scaler")
    return [
        *((rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
        *(np.ndarray, np.dtype, type(np.dtype(np.uint32)), argparse.Namespace),
        *((_Ignored, f"{home}.{name}") for home in homes for name in scalers),
    ]


def read_torch_file(path: Path) -> Any:
    """A `torch.save` file, as weights only."""
    with storage_errors(path), open(path, "rb") as file:
        try:
            with torch.serialization.safe_globals(_inert_types()):
                mapped = zipfile.is_zipfile(file)  # The format before torch 1.6 cannot be.
                return torch.load(os.fspath(path), "cpu", weights_only=True, mmap=mapped)
        except MemoryError:
            raise
        except Exception as error:  # A damaged pickle can raise nearly anything.
            named = re.search(r"GLOBAL ([\w.]+)", str(error))
            if named and isinstance(error, pickle.UnpicklingError):
                raise DataError(
                    f"{path} refers to {named[1]}, which could run code. If you trust the file, "
                    "load it yourself and save its tensors alone."
                ) from None
            raise DataError(f"{path} is damaged or is no checkpoint. Copy it again.") from None


def only_tensors(content: object, path: Path) -> dict[str, Tensor]:
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in content.items()
    ):
        raise DataError(f"{path} does not hold a model's tensors by name. Check the path.")
    return dict(content)
