"""The model that a run starts with: drawn from its seed, or with the weights of `init_from`."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenmill.core.config import to_data
from tokenmill.core.errors import ConfigError
from tokenmill.core.ranks import current_ranks
from tokenmill.models.base import LanguageModelConfig, LayeredModel, ModelConfig, with_config
from tokenmill.models.devices import CPU, keyed_randomness
from tokenmill.models.hf_files import EXPERIMENTS
from tokenmill.models.lstm import LSTMConfig
from tokenmill.models.pieces import StoredTensor
from tokenmill.models.pretrained import Pretrained, find_pretrained
from tokenmill.models.storage import load_weights, require_shapes, without_weights
from tokenmill.tokenizers.base import Tokenizer

_SHAPE = ("layers", "hidden", "heads", "kv_heads", "inner", "vocab_size", "max_positions")
# These describe the run, not the weights.
_OURS = ("init_from", "dropout", "init_std", "init", "mem_length")


def initial_model(config: ModelConfig, seed: int) -> Any:
    with keyed_randomness(CPU, seed, "weights"):
        model = with_config(config.build(), config)
    if config.init_from:
        found = _source(config)
        if found.layout == "tokenmill":  # Its class need not be loaded, as it must for `model`.
            load_weights(model, found.path)
        else:
            weights = {name: stored.whole() for name, stored in found.open()[1].items()}
            require_shapes(weights, model.state_dict(), found.path, "Give a model of this shape.")
            model.load_state_dict(weights)
    return model


def initial_weights(config: ModelConfig, seed: int) -> Iterator[tuple[str, StoredTensor]]:
    """Those of `initial_model`, one at a time, for a built-in family. The last of a name wins."""
    model = without_weights(config)
    if config.init_from:
        found = _source(config)
        stored = found.open(verify=False)[1]
        require_shapes(stored, model.state_dict(), found.path, "Give a model of this shape.")
        return _read(found)
    assert isinstance(model, LayeredModel)
    return _drawn(model, seed)


def _read(found: Pretrained) -> Iterator[tuple[str, StoredTensor]]:
    """Only now are checksums verified, by one rank: a run that resumes reads none of this."""
    yield from found.open(verify=current_ranks().is_main)[1].items()


def _drawn(model: LayeredModel, seed: int) -> Iterator[tuple[str, StoredTensor]]:
    with keyed_randomness(CPU, seed, "weights"):
        for name, drawn in model.drawn_weights():
            yield name, StoredTensor(drawn)


def with_its_shape(config: LanguageModelConfig, given: Collection[str]) -> LanguageModelConfig:
    """`config` in the shape of its checkpoint, except for the keys that were `given`."""
    theirs = _same_family(config, find_pretrained(str(config.init_from), weights=False).config())
    names = [name for name in _SHAPE if hasattr(theirs, name) and f"model.{name}" not in given]
    _check_shape(config, theirs, set(_SHAPE) - set(names))
    return replace(config, **{name: getattr(theirs, name) for name in names})


def inherited_config(config: LanguageModelConfig, tokenizer: Tokenizer | None) -> Any:
    """The config to train with: the checkpoint's, if there is one, with the run's own keys."""
    if not config.init_from:
        return config
    found = _source(config)
    theirs, its_tokenizer = _same_family(config, found.config()), found.tokenizer()
    _check_shape(config, theirs, _SHAPE)
    if tokenizer and its_tokenizer and not _fit(tokenizer, its_tokenizer):
        raise ConfigError(
            f"model.init_from={config.init_from} has another tokenizer than the corpus, so their "
            f"ids mean different things. Build the corpus with its tokenizer."
        )
    return replace(theirs, **{n: getattr(config, n) for n in _OURS if hasattr(config, n)})


def _source(config: ModelConfig) -> Pretrained:
    """Only a language model may come from the hub, and a `Path` is never looked for there."""
    name = str(config.init_from)
    return find_pretrained(name if isinstance(config, LanguageModelConfig) else Path(name))


def _fit(ours: Tokenizer, theirs: Tokenizer) -> bool:
    """GLM's commands follow a run's options, so one of the two may have more of them."""
    if ours.fingerprint == theirs.fingerprint:
        return True
    shared = ours.special_ids.keys() & theirs.special_ids.keys()
    same_commands = all(ours.special_ids[role] == theirs.special_ids[role] for role in shared)
    return same_commands and ours.plain.fingerprint == theirs.plain.fingerprint


def _same_family(config: LanguageModelConfig, theirs: Any) -> Any:
    if type(theirs) is not type(config):
        found, wanted = (to_data(each).get("kind") for each in (theirs, config))
        fitting = EXPERIMENTS[theirs.task] if found == "hf" else f"lm.{found}.Tiny"
        raise ConfigError(
            f"model.init_from={config.init_from} is a {found} model, and this experiment trains "
            f"a {wanted}. Use an experiment of its family, such as {fitting}."
        )
    return theirs


def _check_shape(config: LanguageModelConfig, theirs: Any, names: Collection[str]) -> None:
    if isinstance(config, LSTMConfig):  # It takes the key, but has no heads.
        names = set(names) - {"heads"}
    differing = [
        f"model.{name}={getattr(theirs, name)}, not {value}"
        for name in _SHAPE
        if name in names and (value := getattr(config, name, None)) is not None
        if value != getattr(theirs, name)
    ]
    if differing:
        raise ConfigError(
            f"model.init_from={config.init_from} has another shape: {'; '.join(differing)}. "
            "Set its values, or leave these keys out."
        )
