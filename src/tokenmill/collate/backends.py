"""NumPy arrays as a framework's tensors. A framework is imported only when it is asked for."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import ConfigError, did_you_mean, import_extra

Converter = Callable[[NDArray[Any]], Any]

_BACKENDS: dict[str, Callable[[], Converter]] = {
    "numpy": lambda: np.asarray,
    "torch": lambda: import_extra("torch", "train").from_numpy,
}


def converter(backend: str) -> Converter:
    """The function that makes a tensor of `backend` from an array, sharing its memory."""
    if not isinstance(backend, str) or backend not in _BACKENDS:
        raise ConfigError(f"Unknown backend {backend!r}. {did_you_mean(str(backend), _BACKENDS)}")
    return _BACKENDS[backend]()
