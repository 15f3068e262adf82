"""A stand-in accelerator for a CPU-only torch: real numbers, CUDA's rule against mixing devices,
and a list of the host's waits.

The device is torch's PrivateUse1 backend, set up through private calls of torch 2.13, and its
tensors wrap CPU tensors. Importing this cannot be undone, so it needs a process of its own. It does
not model autocast, streams, pinned memory, NCCL, CUDA's generators or torch.compile, and it cannot
run nn.LSTM. The meta device is no substitute, since it accepts CPU weights, and under
FakeTensorMode a backward pass on a fake CUDA device aborts the process.
"""

import sys

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend("twin", _Backend())
torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device=) then goes through the mode.
torch.__future__.set_swap_module_params_on_conversion(True)  # Weights keep identity, as on CUDA.
torch.autograd.set_multithreading_enabled(False)  # Backward passes stay in this thread.
_library = torch.library.Library("_", "IMPL")  # Autocast may be on, but casts nothing.
_library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
DEVICE, CPU = torch.device("twin", 0), torch.device("cpu")

_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
waits = []  # The operation and our line, each time that CUDA would make the host wait.


def _caller():
    frame = sys._getframe()
    while frame and "/src/tokenmill/" not in frame.f_code.co_filename:
        frame = frame.f_back
    if frame is None:
        return "?"
    return f"{frame.f_code.co_filename.rpartition('/tokenmill/')[2]}:{frame.f_lineno}"


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        self.host = host
        return self

    def __repr__(self):
        return f"OnDevice({self.host!r})"

    def untyped_storage(self):  # Checkpoints compare addresses to find tied weights.
        return self.host.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class SecondDevice(TorchDispatchMode):
    """Catches the calls that name the device without having a tensor on it."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _run(func, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    there, op = [x for x in tensors if isinstance(x, OnDevice)], func.overloadpacket
    target = kwargs.get("device") or (DEVICE if there else CPU)
    if not there and target.type != DEVICE.type:
        return func(*args, **kwargs)
    if op in (aten.copy_, aten._to_copy):
        source = args[1] if op is aten.copy_ else args[0]
        target = args[0].device if op is aten.copy_ else target
        queued = target != CPU and (kwargs.get("non_blocking") or any(args[2:]))
        if source.device.type != target.type and not queued:
            waits.append(f"copy to {target.type} at {_caller()}")
    elif there:
        _check_mixing(func, args, tensors)
    hosts, named = tree_map(lambda x: x.host if isinstance(x, OnDevice) else x, (args, kwargs))
    if named.get("device"):
        named["device"] = CPU
    with torch._C._DisableTorchDispatch():
        result = func(*hosts, **named)
    if target.type == "cpu":
        return result
    if any(x.dtype == torch.float64 for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
        raise TypeError(f"Apple's device has no float64, which {func} made at {_caller()}")
    result = tree_map(lambda x: OnDevice(x) if isinstance(x, torch.Tensor) else x, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if there else result


def _check_mixing(func, args, tensors):
    """As on CUDA, CPU indices into a device tensor and CPU scalars that are only read may mix."""
    op = func.overloadpacket
    indices = [x for x in args[1] if x is not None] if op in _INDEXING else []
    free = set(map(id, indices)) if indices and args[0].device != CPU else set()
    written = args[0] if func._schema.is_mutable else None
    for x in tensors:
        if not isinstance(x, OnDevice) and id(x) not in free and (x.ndim or x is written):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {func} got {DEVICE} "
                f"and a cpu tensor of shape {tuple(x.shape)}, at {_caller()}"
            )
    if op in _WAITING or any(x.dtype == torch.bool or x.device == CPU for x in indices):
        waits.append(f"{op.__name__} at {_caller()}")
