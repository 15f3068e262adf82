import subprocess
import sys
import tracemalloc
from itertools import islice

import numpy as np
import pytest
from support import make_corpus, write_corpus

import tokenmill as tm


@pytest.mark.parametrize(
    ("num_tokens", "seq_length", "batch_size"),
    [(2, 1, 3), (5, 4, 1), (8, 4, 2), (100, 1, 7), (385, 4, 12), (1000, 33, 4)],
)
def test_an_epoch_has_every_target_once_but_for_the_tail(
    counting, num_tokens, seq_length, batch_size
):
    loader = tm.Loader(counting(num_tokens), tm.Causal(seq_length), batch_size=batch_size, epochs=2)
    batches = list(loader)
    targets = np.concatenate([batch.targets[batch.loss_mask == 1] for batch in batches])
    kept = loader.samples_per_epoch * seq_length
    assert 0 <= num_tokens - 1 - kept < seq_length
    for epoch in targets.reshape(2, kept):
        assert sorted(epoch) == list(range(1, kept + 1))
    for batch in batches:
        assert batch.input_ids.shape == (batch_size, seq_length)
        assert (batch.targets == batch.input_ids + 1)[batch.loss_mask == 1].all()
    assert loader.step == len(batches) == -(-2 * loader.samples_per_epoch // batch_size)


def test_a_batch_may_hold_many_epochs_of_a_tiny_corpus(counting):
    batch = next(tm.Loader(counting(9), tm.Causal(4), batch_size=20))
    assert np.sort(batch.input_ids[:, 0].reshape(10, 2)).tolist() == [[0, 4]] * 10


def test_the_samples_do_not_depend_on_the_batch_size_or_the_length_of_the_run(counting):
    corpus = counting(2000)

    def first_800(batch_size, epochs):
        loader = tm.Loader(corpus, tm.Causal(4), batch_size=batch_size, epochs=epochs)
        return [row for b in islice(loader, 800 // batch_size) for row in b.input_ids.tolist()]

    assert first_800(8, 2) == first_800(4, 20) == first_800(8, None)


def test_batch_at_gives_any_step_and_moves_nothing(counting):
    loader = tm.Loader(counting(500), tm.Causal(4), batch_size=8)
    wanted = [loader.batch_at(step).input_ids.tolist() for step in range(40, 0, -1)]
    assert [batch.input_ids.tolist() for batch in islice(loader, 40)] == wanted[::-1]


def test_a_far_step_needs_no_more_memory_than_the_first(counting):
    loader = tm.Loader(counting(500), tm.Causal(4), batch_size=8)
    loader.batch_at(1)
    tracemalloc.start()
    batch = loader.batch_at(10**12)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (batch.targets == batch.input_ids + 1).all()
    assert peak < 4 << 20


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_batch_is_the_callers_to_keep_and_change(counting, backend):
    loader = tm.Loader(counting(500), tm.Causal(4), batch_size=8, backend=backend)
    batch = next(loader)
    assert type(batch) is tm.NestedMap
    assert {type(value).__module__ for value in batch.values()} == {backend}
    assert {key: str(np.asarray(value).dtype) for key, value in batch.items()} == {
        "input_ids": "int64",
        "targets": "int64",
        "loss_mask": "float32",
        "position_ids": "int64",
    }
    before = {key: value.tolist() for key, value in batch.items()}
    next(loader)
    for key, value in batch.items():
        assert np.asarray(value).flags.c_contiguous
        assert value.tolist() == before[key]
        value[0] = -1
        assert value[1:].tolist() == before[key][1:]
    assert {key: value.tolist() for key, value in loader.batch_at(1).items()} == before


def test_a_path_or_a_weighted_corpus_serves_too(counting, tmp_path):
    corpus, path = counting(500), tmp_path / "counting"
    forms = [corpus, path, str(path), {corpus: 3}, {str(path): 0.5}]
    batches = [next(tm.Loader(data, tm.Causal(4), batch_size=8)) for data in forms]
    assert all((batch.input_ids == batches[0].input_ids).all() for batch in batches)


def test_each_document_stays_in_one_split(tmp_path):
    corpus = write_corpus(tmp_path / "c", [[marker] * (9 + marker % 5) for marker in range(100)])
    wanted = [range(80), range(80, 90), range(90, 100)]
    for part, markers in zip(corpus.split("80,10,10"), wanted, strict=True):
        for seed, seq_length in [(0, 4), (1, 4), (0, 7), (1, 7)]:
            loader = tm.Loader(part, tm.Causal(seq_length), batch_size=4, seed=seed, epochs=3)
            seen = set()
            for batch in loader:
                real = batch.loss_mask == 1
                seen.update(batch.input_ids[real], batch.targets[real])
            assert seen == set(markers)


def test_a_split_too_small_for_a_row_is_named(counting):
    _, valid, _ = counting(70).split("8,1,1")
    with pytest.raises(tm.TokenmillError, match=r"validation split.* 7 tokens in 1 doc"):
        tm.Loader(valid, tm.Causal(16), batch_size=1)


def test_the_traced_pieces_spell_each_row(tmp_path):
    lengths = np.random.default_rng(0).choice([0, 1, 3, 20], 60)
    documents = np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1])
    _, corpus, _ = write_corpus(tmp_path / "c", [d.tolist() for d in documents]).split("1,4,1")
    loader = tm.Loader(corpus, tm.Causal(6), batch_size=14, rank=1, world_size=2, epochs=1)
    for batch in loader:
        for row, pieces in enumerate(loader.trace(loader.step)):
            assert all(piece.start < piece.stop for piece in pieces)
            # The split begins with document 10, which is line 11.
            assert all(piece.line == piece.document + 11 for piece in pieces)
            ids = [id for p in pieces for id in p.corpus[p.document][p.start : p.stop]]
            whole_row = [*batch.input_ids[row], batch.targets[row, -1]]
            assert ids == (whole_row if batch.loss_mask[row].any() else [])
    assert loader.trace(loader.step)[-1] == []


def test_a_trace_leads_to_the_source_line(tmp_path):
    corpus = make_corpus(tmp_path, [f"Line number {i} says hello." for i in range(1, 41)])
    _, valid, _ = corpus.split("1,1,0")
    pieces = [p for row in tm.Loader(valid, tm.Causal(16), batch_size=4).trace(2) for p in row]
    assert len(pieces) >= 4
    for piece in pieces:
        with open(piece.path) as file:
            assert f"Line number {piece.line} " in file.readlines()[piece.line - 1]
        assert f"number {piece.line} " in valid.tokenizer.decode(valid[piece.document].tolist())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"seed": None}, "seed is None"),
        ({"epochs": 1.5}, "epochs is 1.5"),
        ({"backend": "pytorch"}, "Did you mean torch"),
        ({"objective": 1024}, "objective is 1024"),
        ({"objective": tm.Causal}, "objective is <class"),
        ({"data": None}, "split of weight 0"),
        ({"data": 3}, "Give a Corpus"),
        ({"data": "3 web code"}, "one weight before each path"),
        ({"data": {"a": -1}}, "weight is -1"),
        ({"data": {"a": float("nan")}}, "weight is nan"),
        ({"schedule": {10: [1, 2]}}, "Give 1 weights"),
        ({"schedule": {10: {"countng": 1}}}, "Did you mean counting"),
        ({"order": "megatorn"}, "Did you mean megatron"),
        ({"data": {}}, "names 0 corpora"),
        ({"data": {"a": 0}}, "weight is 0"),
        ({"data": "no_such_corpus"}, "no_such_corpus"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(counting, change, message):
    arguments = {"data": counting(50), "objective": tm.Causal(4), "batch_size": 2} | change
    with pytest.raises(tm.TokenmillError, match=message):
        tm.Loader(**arguments)


def test_steps_outside_the_run_are_refused(counting):
    loader = tm.Loader(counting(41), tm.Causal(4), batch_size=4, epochs=1)
    for method in loader.batch_at, loader.trace:
        with pytest.raises(tm.TokenmillError, match="step is 0"):
            method(0)
        with pytest.raises(tm.TokenmillError, match="Step 4 is after"):
            method(4)


def test_numpy_batches_need_no_torch(counting, tmp_path):
    counting(50)
    code = (
        "import sys, tokenmill as tm; next(tm.Loader(sys.argv[1], tm.Causal(4), batch_size=2));"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "counting"]).returncode == 0


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_batch_may_be_kept_and_changed(counting, backend):
    loader = tm.Loader(counting(999), tm.Causal(5), batch_size=3, backend=backend)
    kept = next(loader)
    for number, array in enumerate(kept.values()):
        array[:] = -number
    later = [next(loader) for _ in range(9)]
    assert [np.unique(array).tolist() for array in kept.values()] == [[0], [-1], [-2], [-3]]
    for batch in later:
        assert (batch.targets == batch.input_ids + 1).all() and (batch.loss_mask == 1).all()
        assert batch.position_ids.tolist() == [[0, 1, 2, 3, 4]] * 3
