"""How a model is split among ranks, from outside its code."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from tokenmill.models.llama import RMSNorm, SwiGLU
from tokenmill.models.lstm import LSTM
from tokenmill.models.parts import Attention, Block, FeedForward
from tokenmill.models.transformer import Transformer
from tokenmill.models.xl import RelativeAttention
from tokenmill.parallel.vocabulary import SplitEmbedding, split_rows

_HEADS = 2  # Their axis in queries and keys.


def split_sizes(model: nn.Module) -> dict[str, int]:
    """What the number of tensor-parallel ranks must divide."""
    sizes = {}
    for layer in model.modules():
        if isinstance(layer, Attention):
            heads, kv_heads = (x.out_features // layer.head_size for x in (layer.query, layer.key))
            sizes["model.heads"] = heads
            if kv_heads != heads:
                sizes["model.kv_heads"] = kv_heads
        elif isinstance(layer, FeedForward | SwiGLU):
            sizes["model.inner"] = layer.input.out_features
    return sizes


def split_layers(model: nn.Module, mesh: DeviceMesh) -> None:
    """Give each rank some heads, feed-forward units and tokens. Other layers stay whole on each."""
    for layer in list(model.modules()):
        if isinstance(layer, Attention | FeedForward | SwiGLU):
            plan: dict[str, ParallelStyle] = {
                name: RowwiseParallel() if name == "output" else ColwiseParallel()
                for name, child in layer.named_children()
                if isinstance(child, nn.Linear)
            }
            parallelize_module(layer, mesh, plan, src_data_rank=None)
        if isinstance(layer, RelativeAttention):
            layer.register_forward_pre_hook(partial(_own_biases, mesh))
        if isinstance(layer, Attention):
            for norm in (child for child in layer.children() if isinstance(child, RMSNorm)):
                # All heads share its gain, whose gradient is whole only if it sees them all.
                norm.register_forward_pre_hook(
                    lambda _, args: _moved(args[0], mesh, Shard(_HEADS), Replicate())
                )
                norm.register_forward_hook(
                    lambda _, args, heads: _moved(heads, mesh, Replicate(), Shard(_HEADS))
                )
    if isinstance(model, Transformer | LSTM):
        model.add_module("tokens", SplitEmbedding(model.tokens.weight, mesh))
        if isinstance(head := getattr(model, "head", None), nn.Linear):
            head.weight = split_rows(head.weight, mesh)


def _own_biases(mesh: DeviceMesh, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    states, context, visible, (codes, *biases), cached = args
    own = (_moved(bias, mesh, Replicate(), Shard(0)) for bias in biases)
    return states, context, visible, (codes, *own), cached


def _moved(tensor: Tensor, mesh: DeviceMesh, old: Placement, new: Placement) -> Tensor:
    spread = DTensor.from_local(tensor.contiguous(), mesh, [old], run_check=False)
    return spread.redistribute(mesh, [new]).to_local()


def shard_weights(root: nn.Module, mesh: DeviceMesh) -> None:
    """Each block gathers its weights only while it runs, and `root` all the others."""
    for module in [*(x for x in root.modules() if isinstance(x, Block)), root]:
        sharded = fully_shard(module, mesh=mesh, reshard_after_forward=True)
        sharded.set_force_sum_reduction_for_comms(mesh.device_type == "cpu")  # Gloo cannot average.
