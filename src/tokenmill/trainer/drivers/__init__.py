"""What differs between frameworks. A driver's module is imported only for a model of its own."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from tokenmill.core.errors import ConfigError, did_you_mean
from tokenmill.trainer.drivers.base import Framework

_NAMES = {
    "torch": "TorchFramework",
    "paddle": "PaddleFramework",
    "jittor": "JittorFramework",
    "oneflow": "OneFlowFramework",
}
_JAX = {"jax", "jaxlib", "flax", "equinox", "haiku"}


def open_driver(
    name: str | Framework, model: Any, optimizers: Sequence[Any], device: Any, fp16: bool
) -> Framework:
    if isinstance(name, Framework):
        return name
    homes = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    if name == "jax" or homes & _JAX:
        raise ConfigError(
            "JAX has no driver, as its models keep no state to train in place. "
            "Take batches from tm.DataLoader(..., backend='jax') into your own update function."
        )
    if name not in ("auto", *_NAMES):
        raise ConfigError(f"Unknown driver {name!r}. {did_you_mean(str(name), _NAMES)}")
    found = next((known for known in _NAMES if known in homes), None)
    if found is None or name not in ("auto", found):
        raise ConfigError(
            f"The model is a {type(model).__name__}, which driver={name!r} cannot train. Give a "
            "module of torch, Paddle, Jittor or OneFlow, and driver='auto'. JAX gets batches only."
        )
    if isinstance(device, list | tuple):
        if len(device) != 1:
            raise ConfigError(f"device is {device!r}, but a process drives one device. Name one.")
        (device,) = device
    if fp16 and found != "torch":
        raise ConfigError(f"fp16 is for torch only. Leave it out for {found}.")
    framework = getattr(import_module(f"{__name__}.for_{found}"), _NAMES[found])
    return framework(model, optimizers, device, fp16)
