"""The tensors of transformers' GPT-2, Llama, Qwen3 and NanoChat, to and from ours."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from tokenmill.core.errors import DataError
from tokenmill.models.base import Model
from tokenmill.models.fast import FastConfig
from tokenmill.models.gpt import GPTConfig
from tokenmill.models.storage import require_shapes

_GPT2 = {
    "tokens": "wte",
    "positions": "wpe",
    "norm": "ln_f",
    "attention_norm": "ln_1",
    "attention.query": "attn.c_attn",
    "attention.key": "attn.c_attn",
    "attention.value": "attn.c_attn",
    "attention.output": "attn.c_proj",
    "feed_forward_norm": "ln_2",
    "feed_forward.input": "mlp.c_fc",
    "feed_forward.output": "mlp.c_proj",
}
_LLAMA = {
    "tokens": "embed_tokens",
    "norm": "norm",
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward.gate": "mlp.gate_proj",
    "feed_forward.input": "mlp.up_proj",
    "feed_forward.output": "mlp.down_proj",
}
_NANOCHAT = _LLAMA | {"feed_forward.input": "mlp.fc1", "feed_forward.output": "mlp.fc2"}
_HEAD = "lm_head.weight"
_DERIVED = re.compile(r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")  # Older files hold them.
_TRANSPOSED = re.compile(r"\.c_\w+\.weight$")  # GPT-2 stores its matrices as [in, out].


def _prefix(model: Model) -> str:
    return "transformer." if isinstance(model.config, GPTConfig) else "model."


def _groups(model: Model) -> dict[str, list[str]]:
    """Each of their tensors, with those of ours that it joins."""
    modules, layers = (_GPT2, "h") if isinstance(model.config, GPTConfig) else (_LLAMA, "layers")
    modules = _NANOCHAT if isinstance(model.config, FastConfig) else modules
    groups = defaultdict(list)
    for name in model.state_dict():
        parts = re.fullmatch(r"(?:blocks(\.\d+\.))?(.+)(\.\w+)", name)
        assert parts
        layer, module, leaf = parts.groups()
        within = _prefix(model) + (layers + layer if layer else "")
        groups[_HEAD if module == "head" else within + modules[module] + leaf].append(name)
    return groups


def _turned(name: str, tensor: Tensor) -> Tensor:
    return tensor.T if _TRANSPOSED.search(name) else tensor


def hub_tensors(model: Model, read: Callable[[str], Tensor]) -> dict[str, Callable[[], Tensor]]:
    """Under each of their names, what makes the tensor. `read` gives one of ours."""

    def make(name: str, parts: list[str]) -> Tensor:
        joined = torch.cat(list(map(read, parts))) if len(parts) > 1 else read(parts[0])
        return _turned(name, joined)

    return {name: partial(make, name, parts) for name, parts in _groups(model).items()}


def from_hub_names(tensors: Mapping[str, Tensor], model: Model, folder: Path) -> dict[str, Tensor]:
    """A state dict for `model`, which may be on the meta device. Errors use the file's names."""
    groups, prefix = _groups(model), _prefix(model)
    bare = not any(name.startswith(prefix) for name in tensors)  # Saved without the head.
    saved = {
        prefix + name if bare and name != _HEAD else name: tensor
        for name, tensor in tensors.items()
        if not _DERIVED.search(name)
    }
    if _HEAD in saved and _HEAD not in groups:
        head = saved.pop(_HEAD)
        embedding = next(name for name, parts in groups.items() if parts == ["tokens.weight"])
        if not torch.equal(saved.setdefault(embedding, head), head):
            raise DataError(
                f"{folder} ties {_HEAD} to {embedding}, but they differ. Set "
                "tie_word_embeddings to false in its config.json."
            )
    advice = "Use the config.json that was saved with these weights."
    makers = hub_tensors(model, model.state_dict().__getitem__)
    require_shapes(saved, {name: make() for name, make in makers.items()}, folder, advice)
    return {
        part: piece
        for name, parts in groups.items()
        for part, piece in zip(parts, _turned(name, saved[name]).chunk(len(parts)), strict=True)
    }
