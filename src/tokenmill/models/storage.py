"""A model on disk: `model.json` holds its config and `model.safetensors` its weights."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from tokenmill.core.config import load_config, save_config
from tokenmill.core.errors import DataError, TokenmillError, import_extra
from tokenmill.core.files import atomic_write, storage_errors, sync_folder
from tokenmill.models import classifier, fast, glm, gpt, llama, lstm, translator, xl  # noqa: F401
from tokenmill.models.base import Model, ModelConfig, config_of, with_config
from tokenmill.models.pieces import StoredTensor, open_pieces, pieces_folder
from tokenmill.runs.checksums import damaged_file, is_saved, verify_file

_FORMAT = "tokenmill model"
_VERSION = 1
_FAMILIES = (
    fast.FastConfig,
    glm.GLMConfig,
    gpt.GPTConfig,
    llama.LlamaConfig,
    lstm.LSTMConfig,
    xl.XLConfig,
)
AVERAGES = "ema/"  # Starts the names of moving averages in a checkpoint's task.safetensors.


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    plain, seen = {}, set()
    for name, tensor in tensors.items():  # The format has neither strides nor tied weights.
        memory = (tensor := tensor.cpu().contiguous()).untyped_storage().data_ptr()
        plain[name] = tensor.clone() if memory in seen else tensor
        seen.add(memory)
    library = import_extra("safetensors", "train")
    with atomic_write(path) as file:
        mode = os.stat(file.name).st_mode
        try:
            import_extra("safetensors.torch", "train").save_file(plain, file.name, metadata or None)
        except library.SafetensorError as error:  # Only its message has the errno of a full disk.
            if found := re.search(r"(?:os error|Os \{ code:) (\d+)", str(error)):
                raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
            raise
        # The library may have put a new file in the place of ours, for its owner alone to read.
        os.chmod(file.name, mode)
        sync_folder(file.name)


def has_tensors(path: Path) -> bool:
    """Whether they were saved. If they have been lost since, `read_tensors` says so."""
    return is_saved(path) or is_saved(pieces_folder(path))


def open_tensors(path: Path, *, verify: bool = True) -> dict[str, StoredTensor]:
    """The tensors of a safetensors file, or of the pieces that several ranks wrote for it.

    Of ranks that all open one file, one needs to `verify` it. A file of pieces is always verified.
    """
    if not path.exists() and is_saved(pieces_folder(path)):
        return open_pieces(pieces_folder(path), _read_file)
    return {name: StoredTensor(x) for name, x in _read_file(path, verify=verify).items()}


def read_tensors(path: Path) -> dict[str, Tensor]:
    return {name: stored.whole() for name, stored in open_tensors(path).items()}


def _read_file(path: Path, *, verify: bool = True) -> dict[str, Tensor]:
    """The tensors map the file."""
    library = import_extra("safetensors", "train")
    if verify or not path.exists():
        verify_file(path)
    try:
        with storage_errors(path), open(path, "rb") as file:  # The library's errors lack an errno.
            reader = import_extra("safetensors.torch", "train")
            # It opens no path that is not UTF-8, whose stray bytes are unprintable here.
            return reader.load_file(path) if str(path).isprintable() else reader.load(file.read())
    except library.SafetensorError as error:
        raise damaged_file(path, str(error)) from None


def save_model_config(config: ModelConfig, folder: Path) -> None:
    save_config(folder / "model.json", config, format=_FORMAT, version=_VERSION)


def save_model(model: Model, folder: Path) -> None:
    save_model_config(config_of(model), folder)
    write_tensors(folder / "model.safetensors", model.state_dict())


def read_model_config(folder: Path) -> ModelConfig:
    verify_file(folder / "model.json")
    try:
        return load_config(folder / "model.json", ModelConfig, format=_FORMAT, version=_VERSION)  # type: ignore[type-abstract]
    except TokenmillError as error:
        if "is unknown" not in str(error):
            raise
        raise type(error)(f"{error} If your own file defines it, pass --import FILE.") from None


def is_built_in(config: ModelConfig) -> bool:
    """Whether it is one of our language models, which have no buffers and can be built on meta."""
    return type(config) in _FAMILIES


def without_weights(config: ModelConfig) -> Model:
    """A built-in family on the meta device. Any other model is drawn on the CPU."""
    with torch.random.fork_rng(devices=[]), torch.device("meta" if is_built_in(config) else "cpu"):
        return with_config(config.build(), config)


def read_model(folder: Path) -> Model:
    """The model that `save_model` wrote, on the CPU."""
    model = without_weights(config := read_model_config(folder))
    if is_built_in(config):
        model.to_empty(device="cpu")
    load_weights(model, folder)
    return model


def load_weights(model: Model, folder: Path) -> None:
    """Give `model` the saved weights, which must be of its own shape."""
    model.load_state_dict({name: x.whole() for name, x in open_weights(model, folder).items()})


def open_weights(model: Model, folder: Path, *, verify: bool = True) -> dict[str, StoredTensor]:
    path = folder / "model.safetensors"
    saved = open_tensors(path, verify=verify)
    advice = "Keep the model's sizes, or train in a new run folder."
    require_shapes(saved, model.state_dict(), path, advice)
    return saved


def require_shapes(
    saved: Mapping[str, Tensor | StoredTensor], own: Mapping[str, Tensor], path: Path, advice: str
) -> None:
    """Refuse `saved` if a tensor is missing, extra, or of another shape than in `own`."""
    for name in sorted({*saved, *own}):
        found, wanted = (list(x[name].shape) if name in x else "absent" for x in (saved, own))
        if found != wanted:
            raise DataError(
                f"{path} holds a model of another shape: {name} is {found} there and {wanted} "
                f"here. {advice}"
            )
