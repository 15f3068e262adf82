"""NumPy arrays as a framework's tensors. A framework is imported only when it is asked for."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.collate.dtypes import BFLOAT16, cast, dtype_name
from tokenmill.core.errors import ConfigError, did_you_mean, import_extra
from tokenmill.core.nested import NestedMap

Converter = Callable[[NDArray[Any]], Any]

FRAMEWORKS = ("torch", "paddle", "jittor", "oneflow", "jax")
_SIGNED = {np.dtype("uint16"): "int32", np.dtype("uint32"): "int64", np.dtype("uint64"): "int64"}
_X64 = "Set JAX_ENABLE_X64=1 to give JAX 64-bit types."


def _signed(array: NDArray[Any], framework: str) -> NDArray[Any]:
    if array.dtype not in _SIGNED:
        return array
    fix = f"{framework} has no {array.dtype}: use the numpy backend for these values."
    return cast(array, np.dtype(_SIGNED[array.dtype]), fix)


def _paddle() -> Converter:
    paddle = import_extra("paddle", "paddle")
    return lambda array: paddle.to_tensor(_signed(array, "Paddle"))  # It reads uint16 as bfloat16.


def _jittor() -> Converter:
    jittor = import_extra("jittor", "jittor")
    return lambda array: jittor.array(array, dtype=array.dtype.name)  # Unasked, it narrows int64.


def _oneflow() -> Converter:
    oneflow = import_extra("oneflow", "oneflow")

    def convert(array: NDArray[Any]) -> Any:
        wide = array.astype(np.int32) if array.dtype == np.int16 else _signed(array, "OneFlow")
        return oneflow.tensor(wide, dtype=getattr(oneflow, wide.dtype.name))

    return convert


@cache  # A type can be registered only once.
def _jax() -> Converter:
    jax = import_extra("jax", "jax")
    jax.tree_util.register_pytree_node(
        NestedMap,
        lambda batch: (list(batch.values()), tuple(batch)),
        lambda keys, values: NestedMap(zip(keys, values, strict=True)),
    )
    narrowed = jax.dtypes.canonicalize_dtype  # JAX itself would let large values wrap around.
    return lambda array: jax.device_put(cast(array, narrowed(array.dtype), _X64))


_BACKENDS: dict[str, Callable[[], Converter]] = {
    "auto": lambda: np.asarray,  # Never a guess from what happens to be imported.
    "numpy": lambda: np.asarray,
    "raw": lambda: np.ndarray.tolist,
    "torch": lambda: import_extra("torch", "train").from_numpy,
    "paddle": _paddle,
    "jittor": _jittor,
    "oneflow": _oneflow,
    "jax": _jax,
}


def require_backend(backend: str) -> None:
    """Refuse an unknown name, without importing anything."""
    if not isinstance(backend, str) or backend not in _BACKENDS:
        raise ConfigError(f"Unknown backend {backend!r}. {did_you_mean(str(backend), _BACKENDS)}")


def converter(backend: str) -> Converter:
    """The function that makes a tensor of `backend` from an array, whose memory it may share.

    The dtype changes only if the framework lacks it, and a value that would change raises.
    """
    require_backend(backend)
    return _BACKENDS[backend]()


def with_dtype(tensor: Any, backend: str, dtype: str) -> Any:
    """What `converter(backend)` made, in exactly the dtype that a user named."""
    if backend == "raw" or dtype_name(tensor.dtype) == dtype:
        return tensor
    if dtype == BFLOAT16 and backend in ("torch", "paddle", "jax"):
        return tensor.bfloat16() if backend == "torch" else tensor.astype(dtype)
    fix = _X64 if backend == "jax" else f"Ask for {dtype_name(tensor.dtype)}."
    raise ConfigError(f"the {backend} backend has no {dtype}. {fix}")


@cache
def is_tensor_type(kind: type) -> bool:
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    known = packages.intersection((*FRAMEWORKS, "jaxlib", "jittor_core"))
    return bool(known) and hasattr(kind, "shape") and hasattr(kind, "dtype")


def to_numpy(tensor: Any) -> NDArray[Any]:
    """The values of any framework's tensor; float32 for bfloat16."""
    if dtype_name(tensor.dtype) == BFLOAT16:
        tensor = tensor.astype("float32") if hasattr(tensor, "astype") else tensor.float()
    if not hasattr(tensor, "numpy"):
        return np.asarray(tensor)
    tensor = tensor.detach()
    return (tensor.cpu() if hasattr(tensor, "cpu") else tensor).numpy()
