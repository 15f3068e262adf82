"""These tests need an accelerator, which TOKENMILL_TEST_DEVICE names.

`make test-gpu` names cuda. `make test` names the stand-in, twin, in a process of its own.
"""

import os
import warnings
from contextlib import contextmanager, nullcontext

import pytest

KIND = os.environ.get("TOKENMILL_TEST_DEVICE")
collect_ignore_glob = {None: ["test_*.py"], "cuda": []}.get(KIND, ["test_cuda*.py"])

if KIND == "twin":
    from devices import second_device


@pytest.fixture(autouse=True)
def device(tmp_path, monkeypatch):
    """The accelerator. Each test works in a folder of its own."""
    import torch

    monkeypatch.chdir(tmp_path)
    with second_device.SecondDevice() if KIND == "twin" else nullcontext():
        yield torch.device(KIND, 0)


@pytest.fixture
def close():
    """Compares with the CPU's numbers. CUDA multiplies in TF32, which keeps three digits."""
    tolerance = 5e-3 if KIND == "cuda" else 1e-4
    return lambda expected: pytest.approx(expected, rel=tolerance, abs=tolerance / 10)


@pytest.fixture
def waits():
    """`with waits() as found`: afterwards, `found` names each time that the host waited."""

    @contextmanager
    def on_twin():
        second_device.waits.clear()
        yield (found := [])
        found += second_device.waits

    @contextmanager
    def on_cuda():
        import torch

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield (found := [])
            finally:
                torch.cuda.set_sync_debug_mode("default")
        found += (f"{x.filename}:{x.lineno}" for x in caught if "called a sync" in str(x.message))

    return on_twin if KIND == "twin" else on_cuda


@pytest.fixture(scope="session")
def corpora(tmp_path_factory):
    from devices.experiments import make_corpora

    return make_corpora(tmp_path_factory.mktemp("corpora"))
