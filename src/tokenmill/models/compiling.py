"""What torch.compile needs around a step: room for its graphs, and errors that name their cause."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch._dynamo import config  # The name that torch documents for it.

from tokenmill.core.errors import ConfigError

# A function gets a graph for training and for evaluation, with fixed and with varying shapes, in
# each task. torch's limit of 8 is too few.
_GRAPHS = 64
_FAILURES = {"BackendCompilerFailed", "InductorError", "TritonMissing", "GPUTooOldForTriton"}
_CURES = {
    "C++ compiler": "Install a C++ compiler",
    "C compiler": "Install a C compiler",
    "Python.h": "Install Python's headers",
    "working triton": "Install triton",
}


@contextmanager
def compiling(*, asked: bool) -> Iterator[None]:
    """Unless compiling was `asked` for, only flex_attention is compiled."""
    try:
        with config.patch(recompile_limit=max(config.recompile_limit, _GRAPHS)):
            yield
    except RuntimeError as error:
        if type(error).__name__ not in _FAILURES or "out of memory" in str(error):
            raise
        cause = " ".join(str(error).strip().partition("\n\n")[0].split())[:300]
        cures = [cure for sign, cure in _CURES.items() if sign in str(error)]
        way_round = "unset train.compile" if asked else "set train.flex_attention=false"
        advice = f"{cures[0]}, or {way_round}" if cures else way_round[0].upper() + way_round[1:]
        what = "torch.compile" if asked else "compiling flex_attention"
        raise ConfigError(f"{what} failed ({cause}). {advice}.") from error
