"""Each backend against the framework itself.

TOKENMILL_FRAMEWORK names the one to test; the default is torch, which then starts the others that
share its environment.
"""

import os
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
from support import write_corpus

import tokenmill as tm
from tokenmill.collate.backends import to_numpy
from tokenmill.collate.dtypes import NAMES, dtype_name

TENSOR_TYPES = {"jittor": "Var", "jax": "Array"}
WIDENED = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}
SUBSTITUTES = {
    "paddle": WIDENED,
    "oneflow": {**WIDENED, "int16": "int32"},
    "jax": {"int64": "int32", "uint64": "uint32"},
}


@pytest.fixture
def backend():
    return os.environ.get("TOKENMILL_FRAMEWORK", "torch")


def pad(backend, cells, **setting):
    return tm.Collator(backend).set_pad("_single", **setting)(cells)


def contents(tensor):
    return dtype_name(tensor.dtype), to_numpy(tensor).tolist()


def test_a_nested_batch(backend):
    samples = [
        {"src": {"ids": [1, 2], "weights": [0.5]}, "keep": True, "text": "a", "none": []},
        {"src": {"ids": [3], "weights": []}, "keep": False, "text": "b", "none": []},
    ]
    batch = tm.Collator(backend).set_pad(("src", "ids"), -100)(samples)
    tensor_type = getattr(import_module(backend), TENSOR_TYPES.get(backend, "Tensor"))
    assert isinstance(batch["keep"], tensor_type)
    whole = "int32" if backend == "jax" else "int64"
    assert contents(batch["src"]["ids"]) == (whole, [[1, 2], [3, -100]])
    assert contents(batch["src"]["weights"]) == ("float32", [[0.5], [0.0]])
    assert contents(batch["keep"]) == ("bool", [True, False])
    assert list(batch["none"].shape) == [2, 0]
    assert batch["text"] == ["a", "b"]
    assert contents(batch["src"]["ids"] + batch["src"]["ids"])[1] == [[2, 4], [6, -200]]


def test_every_integer_type_keeps_its_values(backend):
    for name in (name for name in NAMES if "int" in name):
        becomes = SUBSTITUTES.get(backend, {}).get(name, name)
        largest = min(np.iinfo(name).max, np.iinfo(becomes).max)
        assert contents(pad(backend, [np.array([largest], name)])) == (becomes, [[largest]])
        if largest < np.iinfo(name).max:
            with pytest.raises(tm.TokenmillError, match=f"row 1: {becomes} cannot hold"):
                pad(backend, [np.array([value], name) for value in (0, largest + 1)])


def test_a_named_dtype_is_given_or_refused(backend):
    lacking = {*SUBSTITUTES.get(backend, ()), *(["float64"] if backend == "jax" else [])}
    if backend in ("jittor", "oneflow"):
        lacking.add("bfloat16")
    for name in NAMES:
        if name in lacking:
            with pytest.raises(tm.TokenmillError, match=f"has no {name}"):
                pad(backend, [[1], []], dtype=name)
        else:
            assert contents(pad(backend, [[1], []], dtype=name)) == (name, [[1], [0]])


def test_its_own_tensors_and_dtypes_are_taken(backend):
    for name in "int32", "float32", *(["bfloat16"] if backend in ("paddle", "jax") else []):
        short, long = (pad(backend, values, dtype=name) for values in ([1], [2, 3]))
        assert contents(pad(backend, [short, long])) == (name, [[1, 0], [2, 3]])
        assert pad("numpy", [short, long]).tolist() == [[1, 0], [2, 3]]
        assert contents(pad(backend, [4], dtype=short.dtype)) == (name, [4])


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader_of_its_name_and_its_prepare_function(backend, workers):
    table = tm.DataSet({"ids": [[n] * (n % 2 + 1) for n in range(5)], "text": list("abcde")})
    table.set_pad("ids", -1).set_ignore("text")
    options = {"num_workers": workers}
    if backend == "jax":  # It has no named loader, and its threads make forks unsafe.
        options |= {"backend": "jax", "multiprocessing_context": "spawn"}
    named = getattr(tm, f"{backend.title()}DataLoader", tm.DataLoader)
    prepare = getattr(tm, f"prepare_{backend}_dataloader", tm.prepare_dataloader)
    loaders = prepare({"train": table, "dev": table}, 2, **options)
    assert type(loaders["dev"]) is named
    assert [contents(batch["ids"])[1] for batch in named(table, 2, **options)] == [
        [[0, -1], [1, 1]],
        [[2, -1], [3, 3]],
        [[4]],
    ]
    tensor_type = getattr(import_module(backend), TENSOR_TYPES.get(backend, "Tensor"))
    seen = []
    for batch in loaders["train"]:
        assert list(batch) == ["ids"] and isinstance(batch["ids"], tensor_type)
        assert to_numpy(batch["ids"])[:, 0].tolist() == loaders["train"].get_batch_indices()
        seen += loaders["train"].get_batch_indices()
    assert sorted(seen) == list(range(5)) != seen


def test_the_corpus_loader(backend, tmp_path):
    corpus = write_corpus(tmp_path / "corpus", [list(range(60_000, 60_040))], 60_040, eod=0)
    ours, plain = (
        next(tm.Loader(corpus, tm.Causal(4), batch_size=2, backend=name))
        for name in (backend, "numpy")
    )
    assert {key: contents(value)[1] for key, value in ours.items()} == {
        key: value.tolist() for key, value in plain.items()
    }
    if backend == "jax":
        total = import_module("jax").jit(lambda batch: batch.input_ids.sum())(ours)
        assert total == plain.input_ids.sum()


def test_64_bits(backend):
    if backend != "jax":
        assert contents(pad(backend, [2**62 + 1])) == ("int64", [2**62 + 1])
        assert contents(pad(backend, [0.1], dtype=float)) == ("float64", [0.1])
        return
    with pytest.raises(tm.TokenmillError, match="JAX_ENABLE_X64"):
        pad(backend, [2**31])
    config = import_module("jax").config
    config.update("jax_enable_x64", True)
    try:
        assert contents(pad(backend, [2**62 + 1])) == ("int64", [2**62 + 1])
    finally:
        config.update("jax_enable_x64", False)


@pytest.mark.skipif("TOKENMILL_FRAMEWORK" in os.environ, reason="one framework was chosen")
@pytest.mark.parametrize("name", ["paddle", "jax"])
def test_all_of_this_in_another_framework(name, tmp_path):
    # A process of its own: Paddle takes over signals, and JAX's threads make later forks unsafe.
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / name}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, __file__],
        env={**os.environ, "TOKENMILL_FRAMEWORK": name},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
