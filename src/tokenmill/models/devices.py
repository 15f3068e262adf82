"""The device that torch computes on: finding it, its number formats, its random numbers, and the
copies to and from it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor

from tokenmill.core.errors import ConfigError
from tokenmill.core.keys import derive_key
from tokenmill.core.ranks import local_rank

CPU = torch.device("cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Dense TFLOP/s in 16 bits with 32-bit sums, from the makers' data sheets. The first entry whose
# words are all in a device's name applies.
_PEAK_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "B200": 2250,
    "A100": 312,
    "A40": 150,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "V100 SXM2": 125,
    "T4": 65,
    "MI300X": 1307,
}


def find_device(name: str, key: str = "train.device") -> torch.device:
    """The device that `name`, the value of `key`, means in this process, with its index."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    kind = accelerator.type if accelerator else "cpu"
    count = torch.accelerator.device_count() if accelerator else 0
    if name == "auto":  # Ranks cannot exchange tensors that are on Apple's GPU.
        name = "cpu" if kind == "mps" and torch.distributed.is_initialized() else kind
    present = ["cpu", *(f"{kind}:{index}" for index in range(count))]
    if name in ("cpu", "cpu:0"):
        return CPU
    if name == kind:
        return torch.device(kind, _own_index(kind, count))
    if name in present:
        return torch.device(name)
    with suppress(RuntimeError, AssertionError, ImportError):  # Which, depends on the kind.
        if torch.device(name).type not in (kind, "meta"):
            return torch.empty(0, device=name).device  # Such as XLA's, which is no accelerator.
    raise ConfigError(
        f"{key}={name} cannot be used: that device is not here. Use one of: {', '.join(present)}."
    )


def _own_index(kind: str, count: int) -> int:
    """A launcher shows each process either all the devices of its node, or only its own."""
    if count == 1:
        return 0
    index = torch.accelerator.current_device_index() or local_rank()
    if index >= count:
        raise ConfigError(
            f"local rank {index} has no {kind} device: it sees {count}. Set --nproc-per-node to "
            f"{count}."
        )
    return max(index, 0)


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware has it. torch can emulate it, but that is slower than fp32."""
    if device.type == "cpu":
        if hasattr(torch.cpu, "get_capabilities"):
            return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        return bool(torch.cpu._is_avx512_bf16_supported())
    if device.type in ("cuda", "xpu"):
        with torch.accelerator.device_index(device.index):
            return bool(
                torch.get_device_module(device).is_bf16_supported(including_emulation=False)
            )
    return False


def choose_precision(precision: str, device: torch.device) -> str:
    if precision == "auto":
        return "bf16" if has_bf16(device) else "fp16" if device.type == "cuda" else "fp32"
    if precision == "bf16" and device.type == "cuda" and not has_bf16(device):
        raise ConfigError(f"{describe(device)} has no bf16. Set train.precision to fp16 or fp32.")
    return precision


def describe(device: torch.device) -> str:
    """Such as "cuda:0 NVIDIA L4"."""
    if device.type in ("cuda", "xpu"):
        return f"{device} {torch.get_device_module(device).get_device_name(device)}"
    return str(device)


def peak_flops(device: torch.device, precision: str) -> float | None:
    """Operations per second, if they are known."""
    words = set(describe(device).replace("-", " ").split())
    if precision == "fp32" or "MIG" in words:
        return None
    return next((x * 1e12 for name, x in _PEAK_TERAFLOPS.items() if words >= {*name.split()}), None)


def uses_tf32(device: torch.device) -> bool:
    """NVIDIA's GPUs have it from Ampere on, and their own variable switches it off."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    wanted = os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    return is_nvidia and wanted and torch.cuda.get_device_capability(device)[0] >= 8


@contextmanager
def tf32_products(device: torch.device) -> Iterator[None]:
    """Inside, matrix products of fp32 use TF32 if `device` does. The switch is the process's."""
    matmul = torch.backends.cuda.matmul
    # torch has two switches, and refuses to read the older once a program has set the newer.
    if (
        not uses_tf32(device)
        or getattr(matmul, "fp32_precision", "") == "tf32"
        or matmul.allow_tf32
    ):
        yield
        return
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False


@contextmanager
def keyed_randomness(device: torch.device, *key: object) -> Iterator[None]:
    """Inside, torch's draws on the CPU and on `device` depend on `key` alone. The caller's are not
    disturbed.
    """
    seed, module = derive_key(*key), torch.get_device_module(device)
    with ExitStack() as restore:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        if hasattr(module, "set_rng_state"):
            restore.callback(module.set_rng_state, module.get_rng_state(device), device)
            module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


def batches_ahead(device: torch.device) -> int:
    """How many batches to prefetch. On a CPU, the thread would take a core from the model."""
    return 0 if device.type == "cpu" else 2


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. The host goes on while the copy waits for its turn."""
    if not tensor.is_cpu or device.type == "mps":  # Apple's copy would read memory that is freed.
        return tensor.to(device)
    if device.type in ("cuda", "xpu"):  # Also if it is pinned: its owner may fill it again.
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)  # Keeps channels_last.
    return tensor.to(device, non_blocking=True)


def to_floats(numbers: Sequence[Tensor | float]) -> list[float]:
    """The values of scalars. All that are on a device are read at one wait."""
    floats, pending = [], {}
    for index, number in enumerate(numbers):
        if isinstance(number, Tensor) and not number.is_cpu:
            pending[index] = number.detach().float()
        floats.append(0.0 if index in pending else _item(number))
    if tensors := list(pending.values()):
        values = torch.stack([x.to(tensors[0].device) for x in tensors]).tolist()
        for index, value in zip(pending, values, strict=True):
            floats[index] = value
    return floats


def _item(number: Tensor | float) -> float:
    return number.item() if isinstance(number, Tensor) else number
