"""Hugging Face's `config.json`, to and from our configs."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill.core.config import from_data
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import read_json
from tokenmill.models.fast import FastConfig
from tokenmill.models.glm import GLMConfig
from tokenmill.models.gpt import GPTConfig
from tokenmill.models.llama import LlamaConfig
from tokenmill.models.transformer import TransformerConfig

_log = logging.getLogger(__name__)

OWN_TYPES = ("gpt2", "llama", "qwen3", "glm", "nanochat")  # Our own families compute these.
# Their key: our field, and the value that transformers assumes without it. `...` is none.
_Keys = Mapping[str, tuple[str, Any]]
_GPT2: _Keys = {
    "vocab_size": ("vocab_size", 50257),
    "n_positions": ("max_positions", 1024),
    "n_layer": ("layers", 12),
    "n_embd": ("hidden", 768),
    "n_head": ("heads", 12),
    "n_inner": ("inner", None),
    "layer_norm_epsilon": ("norm_eps", 1e-5),
    "initializer_range": ("init_std", 0.02),
}
_LLAMA: _Keys = {
    "vocab_size": ("vocab_size", ...),
    "max_position_embeddings": ("max_positions", 2048),
    "num_hidden_layers": ("layers", ...),
    "hidden_size": ("hidden", ...),
    "num_attention_heads": ("heads", ...),
    "num_key_value_heads": ("kv_heads", None),
    "head_dim": ("head_size", None),
    "intermediate_size": ("inner", ...),
    "rms_norm_eps": ("norm_eps", 1e-6),
    "initializer_range": ("init_std", 0.02),
    "tie_word_embeddings": ("tie_embeddings", False),
    "attention_bias": ("attention_bias", False),
    "mlp_bias": ("feed_forward_bias", False),
}
_QWEN3: _Keys = {key: value for key, value in _LLAMA.items() if key != "mlp_bias"} | {
    "head_dim": ("head_size", 128),
    "max_position_embeddings": ("max_positions", 32768),
}
_NANOCHAT: _Keys = {
    "vocab_size": ("vocab_size", 50304),
    "max_position_embeddings": ("max_positions", 2048),
    "num_hidden_layers": ("layers", 12),
    "hidden_size": ("hidden", 768),
    "num_attention_heads": ("heads", 6),
    "intermediate_size": ("inner", 8192),
    "rms_norm_eps": ("norm_eps", 1e-6),
}
_GLM: _Keys = {
    "vocab_size": ("vocab_size", ...),
    "max_sequence_length": ("max_positions", ...),
    "num_layers": ("layers", ...),
    "hidden_size": ("hidden", ...),
    "num_attention_heads": ("heads", ...),
    "block_position_encoding": ("block_positions", True),
    "initializer_range": ("init_std", 0.02),
}
_ROPE: Mapping[str, _Keys] = {
    "none": {},
    "linear": {"factor": ("rope_factor", ...)},
    "llama3": {
        "factor": ("rope_factor", ...),
        "low_freq_factor": ("rope_low_freq_factor", ...),
        "high_freq_factor": ("rope_high_freq_factor", ...),
        "original_max_position_embeddings": ("rope_original_positions", ...),
    },
}
_GELUS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "erf"}
_GPT2_DROPOUTS = ("resid_pdrop", "embd_pdrop", "attn_pdrop")
_GLM_DROPOUTS = ("output_dropout_prob", "embedding_dropout_prob", "attention_dropout_prob")
# Keys that cannot change the logits: notes, hints for decoding, and the order of arithmetic.
_WITHOUT_EFFECT = re.compile(
    r"_.*|.*_token_id|.*_version|summary_.*|unsloth_.*|transformers\.js_config|architectures"
    r"|(torch_)?dtype|use_cache|name_or_path|id2label|label2id|num_labels|task_specific_params"
    r"|tokenizer_class|is_llama_config|pretraining_tp|n_ctx|reorder_and_upcast_attn|return_dict"
    r"|gradient_checkpointing|checkpoint_(activations|num_layers)|attention_scale|pool_token"
    r"|parallel_output|output_(predict|past|attentions|hidden_states)|max_window_layers"
    r"|max_sequence_length|do_sample|temperature|top_[kp]|(max|min)_length|num_beams"
    r"|chunk_size_feed_forward|problem_type|predict_special_tokens"
)


class _Options:
    """The keys of a file that have not been understood yet."""

    def __init__(self, values: object, path: Path) -> None:
        if not isinstance(values, dict):
            raise DataError(f"{path} is not a model's config. Check the path.")
        self.left, self.path = dict(values), path

    def fields(self, keys: _Keys) -> dict[str, Any]:
        for key, (_, default) in keys.items():
            if default is ... and key not in self.left:
                raise DataError(f"{self.path} lacks {key}. Add it, or copy the file again.")
        return {field: self.left.pop(key, default) for key, (field, default) in keys.items()}

    def one_of(self, key: str, *supported: Any) -> Any:
        """The first of `supported` is the default."""
        if (value := self.left.pop(key, supported[0])) not in supported:
            raise DataError(
                f"{self.path} has {key}={value!r}, which tokenmill does not support. "
                f"Use a model with {' or '.join(map(repr, supported))}."
            )
        return value

    def dropout(self, keys: tuple[str, ...]) -> Any:
        rates = [self.left.pop(key, 0.1) for key in keys]
        if any(rate != rates[0] for rate in rates):
            _log.warning("%s has several dropout rates. Training uses %s.", self.path, keys[0])
        return rates[0]

    def refuse_the_rest(self) -> None:
        for key, value in self.left.items():
            if value and not _WITHOUT_EFFECT.fullmatch(key):
                raise DataError(
                    f"{self.path} has the option {key}, which tokenmill does not support. If it "
                    "has no effect on the logits, remove it from a copy of the folder."
                )


def read_hub_config(path: Path) -> TransformerConfig:
    options = _Options(read_json(path), path)
    family = options.left.get("model_type")
    if family == "glm" and "num_layers" not in options.left:
        raise DataError(
            f"{path} describes GLM-4, a later architecture with the same model_type. Use one of "
            "the blank-filling models, such as THUDM/glm-large."
        )
    options.left.setdefault("model_type", None)
    options.one_of("model_type", *OWN_TYPES)
    cls: type[TransformerConfig]
    if family == "gpt2":
        cls, fields = GPTConfig, _gpt2_fields(options)
    elif family == "glm":
        cls, fields = GLMConfig, _glm_fields(options)
    elif family == "nanochat":
        cls, fields = FastConfig, _nanochat_fields(options)
    else:
        cls, fields = LlamaConfig, _llama_fields(options, qwen3=family == "qwen3")
    options.refuse_the_rest()
    try:
        config = from_data(cls, fields)
        vocab_size, seq_length = config._sizes()
        return config.resolved(vocab_size=vocab_size, seq_length=seq_length)
    except ConfigError as error:
        raise DataError(f"{path} cannot be loaded: {error}") from None


def _gpt2_fields(options: _Options) -> dict[str, Any]:
    options.one_of("scale_attn_weights", True)
    options.one_of("tie_word_embeddings", True)
    gelu = _GELUS[options.one_of("activation_function", *_GELUS)]
    return options.fields(_GPT2) | {"gelu": gelu, "dropout": options.dropout(_GPT2_DROPOUTS)}


def _glm_fields(options: _Options) -> dict[str, Any]:
    options.left.pop("auto_map", None)  # Names the remote code that our GLM stands in for.
    options.one_of("spell_func", "lstm", "mlp", "none")  # Idle without `spell_length`.
    options.one_of("tie_word_embeddings", True)
    return options.fields(_GLM) | {"gelu": "erf", "dropout": options.dropout(_GLM_DROPOUTS)}


def _llama_fields(options: _Options, *, qwen3: bool) -> dict[str, Any]:
    options.one_of("hidden_act", "silu", "swish")
    options.one_of("use_sliding_window", False)
    if qwen3:
        options.left.pop("sliding_window", None)  # Idle without the switch above.
    if all(layer == "full_attention" for layer in options.left.get("layer_types") or ()):
        options.left.pop("layer_types", None)
    if options.left.pop("attention_dropout", 0):
        _log.warning("%s sets attention_dropout. To train with it, set dropout.", options.path)
    fields = options.fields(_QWEN3 if qwen3 else _LLAMA) | {"qk_norm": qwen3}
    return fields | _rope_fields(options)


def _nanochat_fields(options: _Options) -> dict[str, Any]:
    options.one_of("hidden_act", "relu2")
    options.left.setdefault("final_logit_softcapping", 15.0)
    options.one_of("final_logit_softcapping", None)
    options.left.pop("initializer_range", None)
    fields, rope = options.fields(_NANOCHAT), _rope_fields(options)
    options.one_of("num_key_value_heads", None, fields["heads"])
    options.left["rope_type"] = rope["rope_scaling"].replace("none", "default")
    options.one_of("rope_type", "default")
    return fields | {"rope_theta": rope["rope_theta"]}


def _rope_fields(options: _Options) -> dict[str, Any]:
    """Version 4 of transformers writes `rope_scaling`, and version 5 `rope_parameters`."""
    old, new = (options.left.pop(key, None) for key in ("rope_scaling", "rope_parameters"))
    rope = _Options(old or new or {}, options.path)
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in options.left:
            rope.left.setdefault(key, options.left.pop(key))
    rope.left.setdefault("rope_type", rope.left.pop("type", "default"))
    rope.one_of("partial_rotary_factor", 1.0, None)
    scaling = rope.one_of("rope_type", "default", "linear", "llama3").replace("default", "none")
    fields = rope.fields({"rope_theta": ("rope_theta", 10_000.0), **_ROPE[scaling]})
    rope.refuse_the_rest()
    return fields | {"rope_scaling": scaling}


def hub_config(config: object) -> dict[str, Any] | None:
    """What `config.json` holds, or None if transformers has no such model."""

    def values(keys: _Keys) -> dict[str, Any]:
        return {key: getattr(config, field) for key, (field, _) in keys.items()}

    if type(config) is GPTConfig:
        return {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "activation_function": "gelu_new" if config.gelu == "tanh" else "gelu",
            **dict.fromkeys(_GPT2_DROPOUTS, config.dropout),
            **values(_GPT2),
            "n_ctx": config.max_positions,  # llama.cpp's converter reads it.
        }
    if type(config) is FastConfig:
        return {
            "model_type": "nanochat",
            "architectures": ["NanoChatForCausalLM"],
            **values(_NANOCHAT),
            "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta},
            "final_logit_softcapping": None,
            "pad_token_id": None,  # Its default is an id, whose embedding would not train.
        }
    if type(config) is not LlamaConfig or (config.qk_norm and config.feed_forward_bias):
        return None
    if config.hidden % config.heads and not config.qk_norm:  # Its Llama refuses that.
        return None
    scaling = {"rope_type": config.rope_scaling, **values(_ROPE[config.rope_scaling])}
    return {
        "model_type": "qwen3" if config.qk_norm else "llama",
        "architectures": ["Qwen3ForCausalLM" if config.qk_norm else "LlamaForCausalLM"],
        **values(_QWEN3 if config.qk_norm else _LLAMA),
        "intermediate_size": config._inner(),
        "head_dim": config._head_size(),
        "num_key_value_heads": config.kv_heads or config.heads,
        "rope_theta": config.rope_theta,
        "rope_scaling": None if config.rope_scaling == "none" else scaling,
    }
