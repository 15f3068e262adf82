"""Which device and number format torch computes in, and its random numbers there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tokenmill.core.errors import ConfigError
from tokenmill.core.keys import derive_key
from tokenmill.train.settings import Precision

CPU = torch.device("cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else CPU


def choose_precision(precision: Precision, device: torch.device) -> Precision:
    """Settle "auto": bf16 only where the hardware has it, since emulating it is slower."""
    if device.type == "cuda":
        if precision == "bf16" and not torch.cuda.is_bf16_supported():
            raise ConfigError("this GPU has no bf16. Set train.precision to fp16 or fp32.")
        best: Precision = "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    else:
        best = "bf16" if _cpu_has_bf16() else "fp32"
    return best if precision == "auto" else precision


def _cpu_has_bf16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def keyed_randomness(device: torch.device, *key: object) -> Iterator[None]:
    """Inside, torch's draws on `device` depend on `key` alone. The caller's are not disturbed."""
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(derive_key(*key))
    try:
        yield
    finally:
        generator.set_state(state)
