"""A model as a folder of its own: safetensors, a config and the tokenizer."""

from __future__ import annotations

import logging
from pathlib import Path

from tokenmill.core.errors import ConfigError
from tokenmill.core.files import StrPath, atomic_folder, write_json
from tokenmill.decoding.conventions import conventions_of, tokenizer_of, trained_format
from tokenmill.models.base import Model
from tokenmill.models.hub_configs import hub_config
from tokenmill.models.hub_names import to_hub_names
from tokenmill.models.pretrained import Pretrained, find_pretrained
from tokenmill.models.storage import (
    AVERAGES,
    has_tensors,
    read_tensors,
    require_shapes,
    save_model,
    write_tensors,
)
from tokenmill.runs.folder import TextFormat
from tokenmill.runs.mirror import fetch_more
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.vocab_files import post_processor, with_parts

_log = logging.getLogger(__name__)


def export(
    name_or_folder: StrPath,
    output: StrPath,
    *,
    ema: bool = False,
    tokenizer: StrPath | Tokenizer | None = None,
    heads: int | None = None,
) -> Path:
    """Write anything that `load_model` takes to the new folder `output`, whole or not at all.

    `load_model` loads the folder, and for GPT-2, Llama and Qwen3 transformers does too. `ema` takes
    a run's moving averages in place of its weights.
    """
    target = Path(output).expanduser()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f"{target} already exists. Remove it, or name another folder.")
    found = find_pretrained(name_or_folder)
    model, codec = found.model(heads=heads), tokenizer_of(found, tokenizer)
    if ema:
        _take_averages(model, found)
    if codec is None:
        _log.warning("%s stores no tokenizer. To add one, name it with --tokenizer.", found.path)
    conventions, config = conventions_of(found, model, codec), hub_config(model.config)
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
        if config is None:
            save_model(model, folder)
            if codec is not None:
                codec.save(folder)
            return target
        special = codec.special_ids if codec else {}
        ends = conventions.end_ids
        eod = special.get("eod")
        config["eos_token_id"] = eod if eod in ends and not trained else (*ends, eod)[0]
        config |= {"bos_token_id": special.get("bos"), "torch_dtype": "float32"}
        write_json(folder / "config.json", config)
        if len(ends) > 1:
            write_json(folder / "generation_config.json", {"eos_token_id": list(ends)})
        write_tensors(folder / "model.safetensors", to_hub_names(model), format="pt")
        if codec is not None:
            _for_transformers(codec).save(folder)
    return target


def _take_averages(model: Model, found: Pretrained) -> None:
    fetch_more(found.run, found.path / "task.*")
    path = found.path / "task.safetensors"
    saved = read_tensors(path) if has_tensors(path) else {}
    averages = {k.removeprefix(AVERAGES): x for k, x in saved.items() if k.startswith(AVERAGES)}
    if not averages:
        raise ConfigError(f"{found.path} holds no moving averages. Leave out --ema.")
    require_shapes(averages, dict(model.named_parameters()), path, "Restore it.")
    model.load_state_dict(model.state_dict() | averages)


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
