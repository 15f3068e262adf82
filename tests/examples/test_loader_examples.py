import runpy

import pytest
import torch
from guide_runner import ROOT
from support import make_corpus

import tokenmill as tm


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    texts = [f"Mill {n} turns. " * (1 + n % 7) for n in range(200)]
    return make_corpus(tmp_path_factory.mktemp("examples"), texts)


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_the_torch_loop_learns_and_resumes_as_if_unbroken(corpus, tmp_path, capsys):
    def losses(checkpoint, steps):
        example("torch_loop")["main"]([corpus.path, str(tmp_path / checkpoint), "--steps", steps])
        words = map(str.split, capsys.readouterr().out.splitlines())
        return {int(step): float(loss) for _, step, _, loss in words}

    unbroken, first, rest = losses("a.pt", "20"), losses("b/c", "7"), losses("b/c", "20")
    assert list(rest) == list(range(8, 21))
    assert first | rest == pytest.approx(unbroken, abs=2e-4)
    assert unbroken[20] < unbroken[1] - 1


def test_transformers_trainer_takes_each_batch_once_and_shifts_no_label(corpus, tmp_path):
    pytest.importorskip("accelerate")
    names = example("transformers_trainer")

    def losses(folder, steps):
        trainer = names["main"]([corpus.path, str(tmp_path / folder), "--steps", str(steps)])
        return [line["loss"] for line in trainer.state.log_history if "loss" in line], trainer

    unbroken, trainer = losses("a", 6)
    assert trainer.loader.step == 12
    losses("b", 2)
    assert losses("b", 6)[0] == pytest.approx(unbroken, abs=1e-4)
    assert losses("b", 6)[0] == []  # A finished run takes no further step.

    # The first step by hand: two batches, each document alone, and a mean over all their targets.
    model, each = names["make_model"](corpus.vocab_size), []
    loader = tm.Loader(corpus, tm.Causal(64, "whole"), batch_size=8)
    for piece in (piece for row in loader.trace(1) for piece in row):
        ids = torch.tensor(corpus[piece.document][piece.start : piece.stop].tolist())
        logits = model(ids[None]).logits[0, :-1]
        each += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none").tolist()
    assert unbroken[0] == pytest.approx(sum(each) / len(each), abs=1e-4)
