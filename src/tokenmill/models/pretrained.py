"""Models with their weights: from a run, an export, the Hugging Face hub or the original GLM."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import StrPath, read_json
from tokenmill.models.base import Model, ModelConfig
from tokenmill.models.foreign_files import download, read_hub_weights
from tokenmill.models.glm import GLMConfig
from tokenmill.models.glm_names import from_glm_names
from tokenmill.models.glm_original import rank_files, read_original
from tokenmill.models.hub_configs import read_hub_config
from tokenmill.models.hub_names import from_hub_names
from tokenmill.models.pieces import StoredTensor
from tokenmill.models.storage import (
    open_weights,
    read_model,
    read_model_config,
    require_shapes,
    without_weights,
)
from tokenmill.runs.checkpoints import require_mounted
from tokenmill.runs.checksums import CHECKSUMS, STATE, is_saved
from tokenmill.runs.folder import RunFolder
from tokenmill.runs.mirror import fetch_more, fetch_run
from tokenmill.tokenizers.base import MAIN_FILES, Tokenizer
from tokenmill.tokenizers.commands import with_spelled_commands
from tokenmill.tokenizers.loading import load_stored_tokenizer, load_tokenizer


def load_model(
    name_or_folder: StrPath, *, dtype: torch.dtype = torch.float32, heads: int | None = None
) -> Model:
    """A torch module in eval mode, on the CPU, from a run folder (its newest checkpoint), one
    checkpoint, an export, a Hugging Face GPT-2, Llama, Qwen3 or GLM, or a checkpoint of the
    original GLM, which may need its number of `heads`.
    """
    return find_pretrained(name_or_folder).model(dtype=dtype, heads=heads)


DECODING_FILE = "tokenmill_decoding.json"  # Every export has it.


@dataclass(frozen=True)
class Pretrained:
    path: Path  # Of the weights.
    layout: Literal["tokenmill", "hub", "glm"]
    run: Path | None = None  # The run folder, if this is one of its checkpoints.

    def config(self) -> ModelConfig:
        if self.layout == "glm":
            return read_original(rank_files(self.path), None)[0]
        if self.layout == "hub":
            return read_hub_config(self.path / "config.json")
        return read_model_config(self.path)

    def model(self, *, dtype: torch.dtype = torch.float32, heads: int | None = None) -> Model:
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise ConfigError(f"dtype is {dtype!r}. Give one such as torch.bfloat16.")
        if self.layout == "tokenmill":
            self._refuse_heads(heads)
            return read_model(self.path).to(dtype).eval()
        model, stored = self.open(heads=heads)
        # Copies, since they map their files, and the parts of a fused matrix share their memory.
        tensors = {
            name: each.whole().to(dtype, copy=True, memory_format=torch.contiguous_format)
            for name, each in stored.items()
        }
        model.load_state_dict(tensors, assign=True)
        return model.eval()

    def _refuse_heads(self, heads: int | None) -> None:
        if heads is not None and self.layout != "glm":
            raise ConfigError(f"{self.path} has a config of its own. Leave heads out.")

    def open(
        self, *, heads: int | None = None, verify: bool = True
    ) -> tuple[Model, dict[str, StoredTensor]]:
        """The model, on the meta device if it is of a built-in family, and its unread weights."""
        self._refuse_heads(heads)
        if self.layout == "tokenmill":
            model = without_weights(read_model_config(self.path))
            return model, open_weights(model, self.path, verify=verify)
        if self.layout == "glm":
            config, tensors = read_original(rank_files(self.path), heads)
        else:
            config, tensors = (
                read_hub_config(self.path / "config.json"),
                read_hub_weights(self.path),
            )
        model = without_weights(config)
        if self.layout == "hub" and isinstance(config, GLMConfig):
            tensors = from_glm_names(tensors)
        elif self.layout == "hub":
            tensors = from_hub_names(tensors, model, self.path)
        require_shapes(tensors, model.state_dict(), self.path, "Copy the checkpoint again.")
        for name, tensor in tensors.items():
            if not tensor.is_floating_point():
                raise DataError(f"{self.path} holds {name} as {tensor.dtype}. Use one of floats.")
        return model, {name: StoredTensor(tensor) for name, tensor in tensors.items()}

    def tokenizer(self) -> Tokenizer | None:
        folder = self.run / "tokenizer" if self.run else self.path
        fetch_more(self.run, folder / "*")
        if not any(any(folder.glob(name)) for name in (*MAIN_FILES, "*.model", "*.tiktoken")):
            return None
        ours = self.layout == "tokenmill" or (folder / DECODING_FILE).is_file()
        tokenizer = load_stored_tokenizer(folder) if ours else load_tokenizer(folder)
        if self.layout == "hub" and isinstance(self.config(), GLMConfig):
            return with_spelled_commands(tokenizer)
        return tokenizer


def find_pretrained(name_or_folder: StrPath, *, weights: bool = True) -> Pretrained:
    """A path that exists is never taken for a hub name. `weights` says what to download."""
    name_or_folder = fetch_run(
        name_or_folder,
        existing=True,
        files=("config.json", "data*.json"),
        checkpoint_files=(CHECKSUMS, STATE, "tasks.json", "model.*" if weights else "model.json"),
    )
    name = os.fspath(name_or_folder)
    path = Path(os.path.expanduser(name))
    require_mounted(path)
    if not name or not os.path.exists(path):
        if not isinstance(name_or_folder, str):
            raise DataError(f"{path} is not a run folder: it does not exist. Check the path.")
        return Pretrained(download(name, weights=weights), "hub")
    if is_saved(path / "model.json"):
        is_checkpoint = any((path / name).is_file() for name in (STATE, CHECKSUMS))
        above = path.resolve().parents[:2] if is_checkpoint else ()
        return Pretrained(path, "tokenmill", next(filter(_is_run, above), None))
    if _is_run(path):
        return Pretrained(RunFolder(path).newest_checkpoint(), "tokenmill", path)
    if (path / "config.json").is_file():
        return Pretrained(path, "hub")
    if path.suffix in (".safetensors", ".json") and path.is_file():
        raise ConfigError(f"{path} is one file of a model. Give its folder, {path.parent}.")
    if rank_files(path):
        return Pretrained(path, "glm")
    raise DataError(
        f"{path} is not a run folder, and holds no model.json, config.json or "
        "mp_rank_00_model_states.pt. Give the folder of a run or of a model."
    )


def _is_run(folder: Path) -> bool:
    content = read_json(folder / "config.json") if (folder / "config.json").is_file() else None
    return isinstance(content, dict) and content.get("format") == "tokenmill run"
