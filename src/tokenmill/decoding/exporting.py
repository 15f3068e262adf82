"""A model as a folder of its own: safetensors, a config and the tokenizer."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError, require_whole
from tokenmill.core.files import StrPath, atomic_folder, read_json, write_json
from tokenmill.decoding.conventions import conventions_of, tokenizer_of, trained_format
from tokenmill.models.base import Model, config_of
from tokenmill.models.devices import DTYPES
from tokenmill.models.hf import HFModel
from tokenmill.models.hf_files import library, quietly
from tokenmill.models.hub_configs import hub_config
from tokenmill.models.hub_names import hub_tensors
from tokenmill.models.llama import LlamaConfig
from tokenmill.models.pieces import (
    StoredPiece,
    StoredTensor,
    Whole,
    piece_file,
    pieces_folder,
    write_index,
)
from tokenmill.models.pretrained import Pretrained, find_pretrained
from tokenmill.models.storage import (
    AVERAGES,
    has_tensors,
    open_tensors,
    require_shapes,
    save_model_config,
    write_tensors,
)
from tokenmill.runs.folder import TextFormat
from tokenmill.runs.mirror import fetch_more
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.vocab_files import post_processor, with_parts

_log = logging.getLogger(__name__)
_PAIR_INPUTS = ["input_ids", "token_type_ids", "attention_mask"]
_Makers = Mapping[str, Callable[[], Tensor]]
_DTYPES = {**DTYPES, **{str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}}


def export(
    name_or_folder: StrPath,
    output: StrPath,
    *,
    ema: bool = False,
    tokenizer: StrPath | Tokenizer | None = None,
    heads: int | None = None,
    dtype: torch.dtype | str = "float32",
    shard_bytes: int = 2 * 10**9,
    adapter: bool = False,
) -> Path:
    """Write anything that `load_model` takes to the new folder `output`, whole or not at all.

    `load_model` loads the folder, and for GPT-2, Llama, Qwen3, `lm.fast.*` and its own models
    transformers does too. `ema` takes a run's moving averages in place of its weights. The weights
    are written as `dtype`, in files of at most `shard_bytes`. LoRA's update is merged into them;
    `adapter` writes it alone instead, for peft.
    """
    target = Path(output).expanduser()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f"{target} already exists. Remove it, or name another folder.")
    require_whole(1, shard_bytes=shard_bytes)
    if (kind := _DTYPES.get(str(dtype).removeprefix("torch."))) is None:
        raise ConfigError(f"dtype is {dtype!r}. Give float32, bfloat16 or float16.")
    found = find_pretrained(name_or_folder)
    (model, stored), codec = found.open(heads=heads), tokenizer_of(found, tokenizer)
    if ema:
        stored |= _averages(model, found)
    if adapter and not (isinstance(model, HFModel) and model.config.lora):
        raise ConfigError(f"{name_or_folder} was not trained with LoRA. Leave out --adapter.")
    shapes, read = model.state_dict(), partial(_converted, stored, kind)
    if codec is None:
        _log.warning("%s stores no tokenizer. To add one, name it with --tokenizer.", found.path)
    conventions, config = conventions_of(found, model, codec), hub_config(config_of(model))
    trained = trained_format(found)
    if trained == TextFormat() and codec is not None:
        _log.warning(
            "%s does not record how its texts began and ended. The export has the tokenizer's own "
            "begin token and chat template.",
            found.run,
        )
    if trained and codec is not None:
        codec = _as_trained(codec, trained)
    with atomic_folder(target.resolve()) as folder:
        conventions.save(folder)
        if isinstance(model, HFModel) or hasattr(model, "save_pretrained"):
            model.load_state_dict({name: stored[name].whole() for name in shapes})
            if isinstance(model, HFModel) and adapter:
                model.to(kind).save_adapter(folder)
            else:
                inner = model.merged() if isinstance(model, HFModel) else model
                _write_their_own(folder, inner, kind, shard_bytes, conventions.end_ids)
                _write_decoding(folder, getattr(config_of(model), "decoding", None))
            if codec is not None:
                if getattr(getattr(model, "inner", model).config, "type_vocab_size", 0) > 1:
                    codec = codec.with_config({**codec.config, "model_input_names": _PAIR_INPUTS})
                _for_transformers(codec).save(folder)
            return target
        if config is None:
            if isinstance(model.config, LlamaConfig):
                _log.warning("transformers has no Llama of this shape. Load it with tm.load_model.")
            save_model_config(config_of(model), folder)
            makers = {name: partial(read, name) for name in shapes}
            _write_pieces(folder, makers, _shards(shapes, kind, shard_bytes), shapes)
            if codec is not None:
                codec.save(folder)
            return target
        special = codec.special_ids if codec else {}
        ends = conventions.end_ids
        eod = special.get("eod")
        config["eos_token_id"] = eod if eod in ends and not trained else (*ends, eod)[0]
        config |= {
            "bos_token_id": special.get("bos"),
            "torch_dtype": str(kind).removeprefix("torch."),
        }
        write_json(folder / "config.json", config)
        if len(ends) > 1:
            write_json(folder / "generation_config.json", {"eos_token_id": list(ends)})
        shapes = {name: make() for name, make in hub_tensors(model, shapes.__getitem__).items()}
        _write_hub_files(folder, hub_tensors(model, read), _shards(shapes, kind, shard_bytes))
        if codec is not None:
            _for_transformers(codec).save(folder)
    return target


def _write_their_own(
    folder: Path, model: Any, dtype: torch.dtype, shard_bytes: int, ends: tuple[int, ...]
) -> None:
    for name, weight in model.named_parameters():
        weight.data = _converted({name: StoredTensor(weight.data)}, dtype, name)
    if getattr(model, "generation_config", None):
        # Anew: transformers loads settings for decoding that it refuses to save.
        decoding = model.generation_config = library().GenerationConfig()
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            if (number := getattr(model.config.get_text_config(), name, None)) != -1:
                setattr(decoding, name, number)
        if ends:
            model.config.get_text_config().eos_token_id = ends[0]
            decoding.eos_token_id = list(ends) if len(ends) > 1 else ends[0]
        if model.config.is_encoder_decoder:
            decoding.decoder_start_token_id = getattr(model.config, "decoder_start_token_id", None)
    with quietly():
        model.save_pretrained(folder, max_shard_size=shard_bytes)


def _write_decoding(folder: Path, inherited: str | None) -> None:
    """The first model's settings for decoding, with the first and last tokens of the training."""
    if inherited and (path := folder / "generation_config.json").is_file():
        own = read_json(path)
        trained = {
            key: own[key] for key in ("eos_token_id", "decoder_start_token_id") if key in own
        }
        write_json(path, own | json.loads(inherited) | trained)


def _averages(model: Model, found: Pretrained) -> dict[str, StoredTensor]:
    fetch_more(found.run, found.path / "task.*")
    path = found.path / "task.safetensors"
    saved = open_tensors(path) if has_tensors(path) else {}
    averages = {k.removeprefix(AVERAGES): x for k, x in saved.items() if k.startswith(AVERAGES)}
    if not averages:
        raise ConfigError(f"{found.path} holds no moving averages. Leave out --ema.")
    require_shapes(averages, dict(model.named_parameters()), path, "Restore it.")
    first_names = {weight: name for name, weight in model.named_parameters()}
    tied = model.named_parameters(remove_duplicate=False)
    return {name: averages[first_names[weight]] for name, weight in tied}


def _converted(stored: Mapping[str, StoredTensor], dtype: torch.dtype, name: str) -> Tensor:
    if not (tensor := stored[name].whole()).is_floating_point():
        return tensor
    converted = tensor.to(dtype)
    if dtype == torch.float16 and (converted.isinf() & tensor.isfinite()).any():
        raise ConfigError(f"{name} has values that float16 cannot hold. Export it as bfloat16.")
    return converted


def _shards(shapes: Mapping[str, Tensor], dtype: torch.dtype, limit: int) -> list[list[str]]:
    """The names in each file. A tensor above the limit has one to itself."""
    shards: list[list[str]] = []
    room = 0
    for name, tensor in shapes.items():
        size = tensor.numel() * dtype.itemsize
        if size > room or not shards:
            shards.append([])
            room = limit
        shards[-1].append(name)
        room -= size
    return shards


def _write_hub_files(folder: Path, makers: _Makers, shards: list[list[str]]) -> None:
    files: dict[str, str] = {}
    total = 0
    for number, names in enumerate(shards, 1):
        counted = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        tensors = {name: makers[name]() for name in names}
        write_tensors(path := folder / f"model{counted}.safetensors", tensors, format="pt")
        files |= dict.fromkeys(names, path.name)
        total += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        write_json(folder / "model.safetensors.index.json", index)


def _write_pieces(
    folder: Path, makers: _Makers, shards: list[list[str]], shapes: Mapping[str, Tensor]
) -> None:
    path, index = folder / "model.safetensors", {}
    if len(shards) <= 1:
        write_tensors(path, {name: make() for name, make in makers.items()})
        return
    (pieces := pieces_folder(path)).mkdir()
    for number, names in enumerate(shards):
        write_tensors(piece_file(pieces, number), {name: makers[name]() for name in names})
        for name in names:
            piece = StoredPiece(rank=number, offset=(0,) * shapes[name].ndim)
            index[name] = Whole(shape=tuple(shapes[name].shape), pieces=(piece,))
    write_index(pieces, index)


def _as_trained(tokenizer: Tokenizer, trained: TextFormat) -> Tokenizer:
    """With the chat template, the begin token and the end token that training saw."""
    config = dict(tokenizer.config)
    if templates := trained.chat_templates:
        listed = [{"name": name, "template": source} for name, source in templates.items()]
        config["chat_template"] = templates["default"] if [*templates] == ["default"] else listed
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer.with_config(config)
    content, start = tokenizer.content, trained.start_ids
    if start is not None and tokenizer.template() != (list(start), []):
        content = with_parts(tokenizer, post_processor=post_processor(tokenizer, start, ()))
        config = {k: x for k, x in config.items() if k not in ("add_bos_token", "add_eos_token")}
    spelled = "eos_token" in str(config.get("chat_template"))  # Then it must stay what it is.
    if trained.end_ids and not spelled:  # Servers stop at the tokenizer's end token.
        config["eos_token"] = tokenizer.reference().id_to_token(trained.end_ids[0])
    return HuggingFaceTokenizer(content, config, tokenizer.source)


def _for_transformers(tokenizer: Tokenizer) -> Tokenizer:
    """Without a class of its own, `AutoTokenizer` rebuilds it by the rules of the model's type."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        _log.warning("the tokenizer has no tokenizer.json, so load it with tm.load_tokenizer.")
        return tokenizer
    roles = tokenizer.special_ids.items()
    spell = tokenizer.reference().id_to_token
    named = {f"{role}_token": spell(number) for role, number in roles if role != "eod"}
    config = named | dict(tokenizer.config) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    config.pop("auto_map", None)
    return HuggingFaceTokenizer(tokenizer.content, config, tokenizer.source)
