"""Models with their weights: from a run, an export, the Hugging Face hub or the original GLM."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import StrPath, read_json
from tokenmill.models.base import Model, ModelConfig
from tokenmill.models.foreign_files import download, read_hub_weights
from tokenmill.models.glm import GLMConfig
from tokenmill.models.glm_names import from_glm_names
from tokenmill.models.glm_original import rank_files, read_original
from tokenmill.models.hf import HFConfig, HFModel, positions_of
from tokenmill.models.hf_files import kind_of_model, loaded_model, parsed, read_architecture
from tokenmill.models.hub_configs import OWN_TYPES, hub_config, read_hub_config
from tokenmill.models.hub_names import from_hub_names, hub_tensors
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
    checkpoint, an export, a Hugging Face language model, or a checkpoint of the original GLM,
    which may need its number of `heads`.
    """
    return find_pretrained(name_or_folder).model(dtype=dtype, heads=heads)


DECODING_FILE = "tokenmill_decoding.json"  # Every export has it.


@dataclass(frozen=True)
class Pretrained:
    path: Path  # Of the weights.
    layout: Literal["tokenmill", "hub", "glm"]
    run: Path | None = None  # The run folder, if this is one of its checkpoints.
    lenient: bool = False  # Whether transformers computes what our family of that type cannot.

    def config(self) -> ModelConfig:
        if self.layout == "glm":
            return read_original(rank_files(self.path), None)[0]
        if self.layout == "tokenmill":
            return read_model_config(self.path)
        content = read_json(path := self.path / "config.json")
        family = content.get("model_type") if isinstance(content, dict) else None
        if isinstance(family, str) and family not in OWN_TYPES:
            return self.transformers_config()
        try:
            return read_hub_config(path)
        except DataError:  # An export of `lm.hf.*` may have an option that our family lacks.
            may_pass = self.lenient and find_spec("transformers") and family in OWN_TYPES
            if not (self.path / DECODING_FILE).is_file() and (
                not may_pass or "num_layers" in content
            ):
                raise
        return self.transformers_config()

    def transformers_config(self) -> HFConfig:
        """This model as one of transformers' own."""
        if self.layout == "hub":
            architecture = read_architecture(self.path)
        elif isinstance(own := self.config(), HFConfig):
            return replace(own, lora=None, base=None, base_revision=None, base_hash=None)
        elif content := hub_config(own):
            architecture = json.dumps(content | {"bos_token_id": None, "eos_token_id": None})
        else:
            raise ConfigError(
                f"transformers has no model like that of {self.run or self.path}. Train it on "
                "with an experiment of its own family."
            )
        config, decoding = parsed(architecture), self.path / "generation_config.json"
        return HFConfig(
            task=kind_of_model(config, self.path),
            architecture=architecture,
            decoding=json.dumps(read_json(decoding)) if decoding.is_file() else None,
            vocab_size=config.get_text_config().vocab_size,
            max_positions=positions_of(config),
            decoder_start_id=getattr(config, "decoder_start_token_id", None),
        )

    def transformers_model(self, *, whole: bool) -> Any:
        """Unless it must be `whole`, a missing head is drawn."""
        config = self.transformers_config()
        assert config.architecture is not None
        if self.layout == "hub":
            return loaded_model(config.task, config.architecture, self.path, whole=whole)
        if isinstance(model := self.model(), HFModel):
            return model.merged()
        makers = hub_tensors(model, model.state_dict().__getitem__)
        tensors = {name: make().contiguous() for name, make in makers.items()}
        return loaded_model(config.task, config.architecture, tensors, whole=True)

    def model(self, *, dtype: torch.dtype = torch.float32, heads: int | None = None) -> Model:
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise ConfigError(f"dtype is {dtype!r}. Give one such as torch.bfloat16.")
        if self.layout == "tokenmill":
            self._refuse_heads(heads)
            return read_model(self.path).to(dtype).eval()
        if self.layout == "hub" and isinstance(config := self.config(), HFConfig):
            self._refuse_heads(heads)
            return HFModel(config, self.transformers_model(whole=True)).to(dtype).eval()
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
        config: ModelConfig
        if self.layout == "glm":
            config, tensors = read_original(rank_files(self.path), heads)
        elif isinstance(config := self.config(), HFConfig):
            model = self.model()
            return model, {name: StoredTensor(x) for name, x in model.state_dict().items()}
        else:
            tensors = read_hub_weights(self.path)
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
        if self.layout == "hub" and "num_layers" in (content := read_json(folder / "config.json")):
            return with_spelled_commands(tokenizer) if content["model_type"] == "glm" else tokenizer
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
    if (path / "adapter_config.json").is_file():
        raise ConfigError(
            f"{path} is an adapter, which peft loads. Give its run, or a merged export."
        )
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
