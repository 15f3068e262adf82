"""Makes transformers' own models from a config or a folder, without running any code of theirs."""

from __future__ import annotations

import copy
import json
import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
import xxhash
from torch import Tensor

from tokenmill.core.errors import DataError, import_extra
from tokenmill.core.files import read_json, storage_errors
from tokenmill.models.foreign_files import weight_files

_log = logging.getLogger(__name__)

ModelKind = Literal["causal", "masked", "seq2seq"]
EXPERIMENTS = {"causal": "lm.hf.Causal", "masked": "lm.hf.Masked", "seq2seq": "lm.hf.Seq2Seq"}
_MAPPINGS = {
    "causal": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "masked": "MODEL_FOR_MASKED_LM_MAPPING",
    "seq2seq": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
}
_ANY_WEIGHTS = (".safetensors", ".bin", ".h5", ".msgpack", ".gguf", ".pt", ".pth", ".onnx", ".ckpt")


def library() -> Any:
    return import_extra("transformers", "tune")


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars and reports, of which we say what matters, and offline:
    importing its GPT-Neo would fetch a kernel from the hub.
    """
    logs = library().utils.logging
    from huggingface_hub import constants

    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    level, has_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
        logs.set_verbosity(level)
        if has_bars:
            logs.enable_progress_bar()


def read_architecture(folder: Path) -> str:
    """Its config.json, without the keys that name code or kernels to fetch."""
    content = read_json(path := folder / "config.json")
    if not isinstance(content, dict) or not isinstance(content.get("model_type"), str):
        raise DataError(f"{path} has no model_type, so it is no model's config. Check the path.")
    if content["model_type"] not in library().CONFIG_MAPPING:
        raise DataError(
            f"{path} has model_type={content['model_type']!r}, which transformers "
            f"{library().__version__} does not have. tokenmill runs no code that comes with a "
            "model. Upgrade transformers, or use another model."
        )
    if content.get("quantization_config"):
        raise DataError(f"{folder} holds a quantized model. Use the one that it was made from.")
    architecture = json.dumps(_without_code(content), sort_keys=True)
    try:
        parsed(architecture)
    except Exception as error:  # Its checks raise several kinds of their own.
        cause = " ".join(str(error).split())
        raise DataError(f"transformers refuses {path} ({cause}). Correct it.") from None
    return architecture


def _without_code(content: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in content.items()
        if key != "auto_map" and not key.endswith(("_implementation", "_implementation_internal"))
    }


def parsed(architecture: str) -> Any:
    with tempfile.TemporaryDirectory() as folder, quietly():
        Path(folder, "config.json").write_text(architecture, encoding="utf-8")
        config = library().AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    return config


def kind_of_model(config: Any, place: object) -> ModelKind:
    def is_among(kind: str) -> bool:
        with quietly():
            return type(config) in getattr(library(), _MAPPINGS[kind])

    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if getattr(config, "is_encoder_decoder", False):
        if is_among("seq2seq"):
            return "seq2seq"
    elif is_among("masked") and not is_decoder:
        return "masked"
    elif is_among("causal"):
        return "causal"
    raise DataError(
        f"{place} is a {config.model_type} model, which is no language model that transformers "
        "has. Give a causal, a masked or a sequence-to-sequence one."
    )


def _class_and_config(kind: ModelKind, architecture: str) -> tuple[Any, Any]:
    config = parsed(architecture)
    with quietly():
        cls = getattr(library(), _MAPPINGS[kind])[type(config)]
    # A model of text and images may have a class for its text alone.
    is_part = cls.config_class is config.sub_configs.get("text_config")
    return cls, config.get_text_config() if is_part else config


def drawn_model(kind: ModelKind, architecture: str) -> Any:
    cls, config = _class_and_config(kind, architecture)
    with quietly():
        return cls(config).float()


def loaded_model(
    kind: ModelKind, architecture: str, weights: Path | Mapping[str, Tensor], *, whole: bool
) -> Any:
    """Unless it must be `whole`, weights that the files lack are drawn, with a warning."""
    cls, config = _class_and_config(kind, architecture)
    folder, tensors = (weights, None) if isinstance(weights, Path) else (None, dict(weights))
    if folder is not None:
        _require_room(folder, cls, config)
    options = {"config": config, "dtype": torch.float32, "output_loading_info": True}
    options["use_kernels"] = False  # By default, it would fetch kernels from the hub and run them.
    try:
        with quietly():
            model, report = cls.from_pretrained(folder, state_dict=tensors, **options)
    except MemoryError:
        raise
    except Exception as error:  # Each format of weights has its own.
        cause = str(error).strip().partition("\n")[0]
        raise DataError(f"transformers cannot load {folder} ({cause}). Copy it again.") from None
    if missing := sorted(report["missing_keys"]):
        lacks = f"{folder} lacks {len(missing)} weights of a {cls.__name__}, such as {missing[0]}"
        if whole:
            raise DataError(f"{lacks}. Use a model that was saved with its language model's head.")
        _log.warning("%s. They start at random.", lacks)
    return model


def _require_room(folder: Path, cls: Any, config: Any) -> None:
    """transformers would fill the memory with the weights that the files lack, before saying so."""
    with storage_errors(folder):
        size = sum(path.stat().st_size for path in weight_files(folder))
    with quietly(), torch.device("meta"):
        count = sum(weight.numel() for weight in cls(copy.deepcopy(config)).parameters())
    if count > 2 * size:
        raise DataError(
            f"the config of {folder}, with model_type={config.model_type!r}, has {count:,} "
            f"parameters, and its files have {size:,} bytes. Copy both again."
        )


def has_weights(folder: Path) -> bool:
    """Of any format: those that cannot be read are an error, and no cause to start at random."""
    return any(set(path.suffixes) & set(_ANY_WEIGHTS) for path in folder.iterdir())


def weights_hash(folder: Path) -> str:
    content = xxhash.xxh3_128()
    for path in weight_files(folder):
        with storage_errors(path), open(path, "rb") as file:
            while chunk := file.read(1 << 22):
                content.update(chunk)
    return content.hexdigest()
