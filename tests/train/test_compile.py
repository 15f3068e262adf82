"""train.compile: no graph break, the loss included, and errors that name their cause."""

from functools import partial

import pytest
import torch
from devices.experiments import config, make_corpora, train
from torch._dynamo.utils import counters

import tokenmill as tm
from tokenmill.models import loss


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    return make_corpora(tmp_path_factory.mktemp("corpora"))


@pytest.fixture(autouse=True)
def fresh_compiler(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counters.clear()
    yield
    torch.compiler.reset()
    loss._compiled_score.cache_clear()


def test_a_compiled_run_has_the_same_losses(corpora):
    keys = {"train__device": "cpu", "data__packing": "stream", "data__eval_batch_size": 2}
    expected = train("gpt", corpora, "plain", **keys)
    found = train("gpt", corpora, "compiled", train__compile=True, **keys)
    assert found == pytest.approx(expected, rel=1e-4)
    assert counters["stats"]["unique_graphs"] and not counters["graph_break"]


@pytest.mark.parametrize(
    "case", ["llama-packed", "glm", "xl", "lstm", "averages", "recomputed", "images", "own"]
)
def test_the_layers_and_the_loss_are_traced_without_a_break(case, corpora, monkeypatch):
    graphs = []

    def note(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=note))
    job = config(case, corpora, train__compile=True, train__device="cpu").prepare()
    batches = iter(job.batches)
    for step in range(1, 5):
        job.driver.train_step(next(batches), step, 0.01)
    assert not counters["graph_break"]
    assert any("log_softmax" in code or "cross_entropy" in code for code in graphs)
    assert any("linear" in code for code in graphs) or case == "lstm"
    assert len(graphs) <= 6


@pytest.mark.parametrize(
    ("cause", "advice"),
    [
        ("No working C++ compiler found", r"\. Install a C\+\+ compiler, or unset train\.compile"),
        ("fatal error: Python.h: No such file", r"\. Install Python's headers, or unset"),
        ("out of resource: shared memory", r"shared memory\)\. Unset train\.compile\.$"),
        ("CUDA out of memory.", r"does not fit in memory"),
    ],
)
def test_a_failure_gets_the_advice_that_fits(cause, advice, corpora, monkeypatch):
    def fail(graph, inputs):
        raise RuntimeError(cause)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fail))
    with pytest.raises(tm.TokenmillError, match=advice):
        train("gpt", corpora, "run", train__compile=True, train__device="cpu")
