"""How a model is split among ranks, from outside its code."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.nn import functional

from tokenmill.models.fast import SquaredReLU
from tokenmill.models.hf import HFModel
from tokenmill.models.llama import RMSNorm, SwiGLU
from tokenmill.models.lstm import LSTM
from tokenmill.models.parts import Attention, Block, FeedForward
from tokenmill.models.transformer import Transformer
from tokenmill.models.xl import RelativeAttention
from tokenmill.parallel.vocabulary import SplitEmbedding, as_computed, split_rows, summed


def split_sizes(model: nn.Module) -> dict[str, int]:
    """What the number of tensor-parallel ranks must divide."""
    sizes = {}
    for layer in model.modules():
        if isinstance(layer, Attention):
            heads, kv_heads = (x.out_features // layer.head_size for x in (layer.query, layer.key))
            sizes["model.heads"] = heads
            if kv_heads != heads:
                sizes["model.kv_heads"] = kv_heads
        elif isinstance(layer, FeedForward | SwiGLU | SquaredReLU):
            sizes["model.inner"] = layer.input.out_features
    return sizes


def is_split(model: nn.Module, name: str) -> bool:
    """Whether `split_layers` would split the weight `name`."""
    pattern = r"(tokens|head)\.weight|blocks\.\d+\.\w+\.(output\.weight|(?!output|\w*norm)\w+\.\w+)"
    return isinstance(model, Transformer | LSTM) and re.fullmatch(pattern, name) is not None


def split_layers(model: nn.Module, mesh: DeviceMesh) -> None:
    """Give each rank some heads, feed-forward units and tokens. Other layers stay whole on each.

    As in Megatron, a branch sums its output over the ranks once, and its input's gradient once.
    """
    for layer in list(model.modules()):
        if not isinstance(layer, Attention | FeedForward | SwiGLU | SquaredReLU):
            continue
        for name, child in list(layer.named_children()):
            if isinstance(child, nn.Linear):
                kind = _SplitInputs if name == "output" else _SplitOutputs
                layer.add_module(name, kind(child, mesh))
            elif isinstance(child, RMSNorm):
                layer.add_module(name, _NormOfSplitHeads(child, mesh))
        enter = _enter_attention if isinstance(layer, Attention) else _enter_feed_forward
        layer.register_forward_pre_hook(partial(enter, mesh))
    if isinstance(model, Transformer | LSTM):
        model.add_module("tokens", SplitEmbedding(model.tokens.weight, mesh))
        if isinstance(head := getattr(model, "head", None), nn.Linear):
            head.weight = split_rows(head.weight, mesh)


def _split(weight: Tensor, mesh: DeviceMesh, axis: int) -> nn.Parameter:
    piece = distribute_tensor(weight.detach(), mesh, [Shard(axis)], src_data_rank=None)
    return nn.Parameter(piece, weight.requires_grad)


class _SplitOutputs(nn.Module):
    """A linear layer of which each rank computes some outputs."""

    def __init__(self, whole: nn.Linear, mesh: DeviceMesh) -> None:
        super().__init__()
        self.weight: Any = _split(whole.weight, mesh, 0)
        self.bias: Any = None if whole.bias is None else _split(whole.bias, mesh, 0)

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to_local()
        return functional.linear(x, self.weight.to_local(), bias)


class _SplitInputs(nn.Module):
    """A linear layer of which each rank has some inputs, and all get the whole output."""

    def __init__(self, whole: nn.Linear, mesh: DeviceMesh) -> None:
        super().__init__()
        self.weight: Any = _split(whole.weight, mesh, 1)
        self.bias, self._mesh = whole.bias, mesh

    def forward(self, x: Tensor) -> Tensor:
        total = summed(functional.linear(x, self.weight.to_local()), self._mesh)
        return total if self.bias is None else total + self.bias.to(total.dtype)


class _NormOfSplitHeads(RMSNorm):
    """All heads share its gain, so each rank has only a part of the gain's gradient."""

    def __init__(self, whole: RMSNorm, mesh: DeviceMesh) -> None:
        super().__init__(list(whole.normalized_shape), whole.eps, device="meta")
        self.weight, self._mesh = whole.weight, mesh

    def normalize(self, x: Tensor, gain: Tensor) -> Tensor:
        return super().normalize(x, _with_summed_gradient(gain, self._mesh))


def _enter_feed_forward(mesh: DeviceMesh, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (_with_summed_gradient(as_computed(args[0]), mesh),)


def _enter_attention(mesh: DeviceMesh, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    states, context, visible, codes, cached = args
    context = _with_summed_gradient(as_computed(context), mesh)
    if isinstance(layer, RelativeAttention):
        spread = (DTensor.from_local(x, mesh, [Replicate()], run_check=False) for x in codes[1:])
        codes = (codes[0], *(x.redistribute(mesh, [Shard(0)]).to_local() for x in spread))
    return context[:, -states.shape[1] :], context, visible, codes, cached


def _with_summed_gradient(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    spread = DTensor.from_local(tensor, mesh, [Replicate()], run_check=False)
    return spread.to_local(grad_placements=[Partial()])


def shard_weights(root: nn.Module, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """Each block gathers its weights only while it runs, in `dtype`. `root` gathers the others.

    Those stay in float32, or the loss would sum the output layer's gradient in half precision. A
    block's inputs are not cast, since that would round the rotary tables.
    """
    narrow = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    policies: dict[nn.Module, MixedPrecisionPolicy] = {
        x: narrow for x in root.modules() if isinstance(x, Block)
    }
    for model in (x for x in root.modules() if isinstance(x, Transformer)):
        if model.output_weight is not model.tokens.weight:  # Then it is needed only for a moment.
            policies[model.tokens] = MixedPrecisionPolicy()
    for foreign in (x for x in root.modules() if isinstance(x, HFModel)):
        # Their norms may not take narrow weights with wide inputs.
        policies |= dict.fromkeys(foreign.blocks(), MixedPrecisionPolicy())
    for module, policy in (policies | {root: MixedPrecisionPolicy()}).items():
        sharded = fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        sharded.set_force_sum_reduction_for_comms(mesh.device_type == "cpu")  # Gloo cannot average.
