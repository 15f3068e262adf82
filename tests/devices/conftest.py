"""These tests need an accelerator, which TOKENMILL_TEST_DEVICE names.

`make test-gpu` names cuda. `make test` names the stand-in, twin, in a process of its own.
"""

import os
from contextlib import nullcontext

import pytest
from support import GOLDEN, tiny_tokenizer

import tokenmill as tm

KIND = os.environ.get("TOKENMILL_TEST_DEVICE")
collect_ignore_glob = [] if KIND else ["test_*.py"]

if KIND == "twin":
    from devices import second_device


@pytest.fixture(autouse=True)
def device(tmp_path, monkeypatch):
    """The accelerator. Each test works in a folder of its own."""
    import torch

    monkeypatch.chdir(tmp_path)
    with second_device.SecondDevice() if KIND == "twin" else nullcontext():
        yield torch.device(KIND, 0)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    source, prefix = GOLDEN / "megatron/input/prose.jsonl", tmp_path_factory.mktemp("c") / "prose"
    return tm.preprocess(source, prefix, tiny_tokenizer(), append_eod=True).corpora[0].path
