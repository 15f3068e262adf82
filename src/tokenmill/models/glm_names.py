"""The tensors of the original GLM and of its Hugging Face port, under our names."""

from __future__ import annotations

import re
from collections.abc import Mapping

from torch import Tensor

from tokenmill.core.errors import DataError

_DERIVED = "position_embeddings.inv_freq"
_OUTSIDE_LAYERS = {
    "word_embeddings.weight": "tokens.weight",
    "position_embeddings.weight": "positions.weight",
    "block_position_embeddings.weight": "block_positions.weight",
    "final_layernorm.weight": "norm.weight",
    "final_layernorm.bias": "norm.bias",
    "r_w_bias": "content_bias",
    "r_r_bias": "position_bias",
}
_IN_LAYERS = {
    "input_layernorm": ["attention_norm"],
    "attention.query_key_value": ["attention.query", "attention.key", "attention.value"],
    "attention.relative": ["attention.relative"],
    "attention.dense": ["attention.output"],
    "post_attention_layernorm": ["feed_forward_norm"],
    "mlp.dense_h_to_4h": ["feed_forward.input"],
    "mlp.dense_4h_to_h": ["feed_forward.output"],
}


def from_glm_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict for `GLM` or `TransformerXL`. Tensor-parallel files must be merged first."""
    renamed = {}
    for original, tensor in tensors.items():
        name = original.removeprefix("glm.").removeprefix("transformer.")
        layer = re.fullmatch(r"layers\.(\d+)\.(.+)\.(weight|bias)", name)
        if name in _OUTSIDE_LAYERS:
            renamed[_OUTSIDE_LAYERS[name]] = tensor
        elif layer and (modules := _IN_LAYERS.get(layer[2])):
            for module, part in zip(modules, tensor.tensor_split(len(modules)), strict=True):
                renamed[f"blocks.{layer[1]}.{module}.{layer[3]}"] = part
        elif name != _DERIVED:
            raise DataError(
                f"the checkpoint holds {original!r}, which is no part of a GLM. "
                "Give the checkpoint of a pretrained GLM, without a task's head."
            )
    return renamed
