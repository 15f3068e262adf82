import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_corpus, write_corpus

import tokenmill as tm
from tokenmill.core.arrays import offsets_of
from tokenmill.objectives.base import Text
from tokenmill.objectives.segments import segmented
from tokenmill.order.packing import best_fit

quick = settings(deadline=None, derandomize=True, max_examples=60)


def counting(path, lengths, **options):
    edges = pairwise(offsets_of(np.array(lengths)).tolist())
    return write_corpus(path, [list(range(a + 1, b + 1)) for a, b in edges], **options)


@quick
@given(st.lists(st.integers(1, 200), max_size=60))
def test_best_fit_equals_the_plain_version(sizes):
    rooms, want = {}, []
    for size in sizes:
        fitting = [row for row in reversed(rooms) if rooms[row] >= size]
        row = min(fitting, key=rooms.get, default=len(rooms))
        rooms[row] = rooms.pop(row, 200) - size
        want.append(row)
    assert best_fit(np.array(sizes, np.int64), 200).tolist() == want


@quick
@given(st.lists(st.lists(st.integers(1, 3), max_size=3), max_size=4), st.booleans())
def test_segmented_rows_equal_the_plain_version(rows, across):
    lengths = np.array([n for row in rows for n in row], np.int64)
    tokens = np.arange(1, lengths.sum() + 1, dtype=np.uint16)
    offsets = offsets_of(np.array([len(row) for row in rows], np.int64))
    text = Text(tokens, (tokens % 4 > 0).astype(np.uint8), lengths, offsets, None, None)
    batch, source = segmented(text, 5, 8, 0, across=across), iter(tokens.tolist())
    for number, row in enumerate(rows + [[]] * (5 - len(rows))):
        cells = [(next(source), s, p) for s, n in enumerate(row, 1) for p in range(n)]
        cells += [(0, 0, p) for p in range(9 - len(cells))]
        want = [
            (token, after % 4 > 0 and (across or then == segment), after, position, segment)
            for (token, segment, position), (after, then, _) in pairwise(cells)
        ]
        keys = "input_ids", "loss_mask", "targets", "position_ids", "segment_ids"
        assert list(zip(*(batch[key][number] for key in keys), strict=True)) == want
        ends = np.minimum(np.cumsum([0, *row]), 8).tolist()
        assert batch.cu_seqlens[number].tolist() == ends + [8] * (9 - len(ends))


def test_documents_of_3_2_and_3_tokens_in_a_row_of_8(tmp_path):
    corpus = counting(tmp_path / "c", [3, 2, 0, 3, 1])
    batch = next(tm.Loader(corpus, tm.Causal(8, isolate_documents=True), batch_size=1))
    assert batch.cu_seqlens.tolist() == [[0, 3, 5, 8, 8, 8, 8, 8, 8]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 1, 0, 1, 2]]
    assert batch.loss_mask.tolist() == [[1, 1, 0, 1, 0, 1, 1, 0]]


@pytest.mark.parametrize("options", [{"packing": "whole"}, {"isolate_documents": True}])
def test_an_eod_id_in_the_text_is_no_boundary(tmp_path, options):
    corpus = write_corpus(tmp_path / "c", [[5, 2, 6, 2]], vocab_size=9, eod=2)
    batch = next(tm.Loader(corpus, tm.Causal(3, **options), batch_size=2))
    assert [5, 2, 6] in batch.input_ids.tolist()
    row = batch.input_ids.tolist().index([5, 2, 6])
    assert batch.segment_ids[row].tolist() == batch.loss_mask[row].tolist() == [1, 1, 1]


@pytest.mark.parametrize("packing", ["whole", "none"])
def test_an_epoch_predicts_each_token_once_and_reports_its_waste(tmp_path, packing):
    lengths = np.random.default_rng(0).integers(0, 40, 300).tolist()
    masks = [np.arange(n) % 5 != 2 for n in lengths]
    corpus, objective = counting(tmp_path / "c", lengths, masks=masks), tm.Causal(16, packing)
    objective = replace(objective, fixed_shape=True)
    batches = list(tm.Loader(corpus, objective, batch_size=4, epochs=1))
    got = Counter(t for b in batches for t in b.targets[b.loss_mask > 0].tolist())
    assert got == Counter(t for d, m in zip(corpus, masks, strict=True) for t in d[1:][m[1:]])
    inputs = [t for b in batches for t in b.input_ids[b.input_ids > 0].tolist()]
    assert sorted(inputs) == list(range(1, sum(lengths) + 1))
    report = objective.report(corpus)
    rows = sum(int(b.input_ids.any(axis=1).sum()) for b in batches)
    assert report["padding_tokens"] == rows * 16 - sum(lengths)
    assert report["cut_documents"] == sum(n > 16 for n in lengths)
    assert (report["padding_fraction"] < 0.03) == (packing == "whole")


def test_unpacked_rows_are_padded_by_length_and_not_by_value(tmp_path):
    corpus = write_corpus(tmp_path / "c", [[5, 6, 7, 2], [5, 2]], vocab_size=9, eod=2)
    batch = next(tm.Loader(corpus, tm.Causal(8, "none"), batch_size=2))
    assert sorted(batch.loss_mask.tolist()) == [[1, 0, 0], [1, 1, 1]]
    fixed = next(tm.Loader(corpus, tm.Causal(8, "none", fixed_shape=True), batch_size=2))
    assert fixed.input_ids.shape == (2, 8)


def test_buckets_keep_to_their_budget(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 40, 300).tolist()
    objective = tm.Causal(32, "none", max_tokens=64)
    batches = list(tm.Loader(counting(tmp_path / "c", lengths), objective, batch_size=99, epochs=1))
    assert max(batch.input_ids.size for batch in batches) <= 64
    assert sum(batch.loss_mask.sum() for batch in batches) == sum(lengths) - len(lengths)


@pytest.mark.parametrize("options", [{"packing": "whole"}, {"isolate_documents": True}])
def test_a_new_length_repeats_no_target_and_still_isolates(tmp_path, options):
    corpus = counting(tmp_path / "c", [21] * 100)
    old, new = (tm.Loader(corpus, tm.Causal(n, **options), batch_size=2, epochs=1) for n in (8, 12))
    batches = [next(old) for _ in range(5)]
    new.load_state_dict(old.state_dict(), allow_change=True)
    targets = [t for b in [*batches, *new] for t in b.targets[b.loss_mask > 0].tolist()]
    assert len(set(targets)) == len(targets) > 1800
    assert all(target % 21 != 1 for target in targets)


def test_inter_document_masking_goes_by_stored_sequences(tmp_path):
    corpus = make_corpus(tmp_path, [{"text": ["one two", "three", "four five six"]}])
    lengths = [len(each) for each in corpus.sequences(0)]
    length = sum(lengths) - 1
    batch = next(tm.Loader(corpus, tm.Causal(length, inter_document_masking=True), batch_size=1))
    assert batch.cu_seqlens[0, :4].tolist() == [0, lengths[0], sum(lengths[:2]), length]
    assert batch.loss_mask.all()


def test_settings_list_only_what_is_not_default():
    want = {"objective": "Causal", "seq_length": 8, "packing": "whole"}
    assert tm.Causal(np.int64(8), "whole", False).settings() == want


@pytest.mark.parametrize(
    "options",
    [
        {"packing": "hole"},
        {"max_tokens": 99},
        {"fixed_shape": True, "packing": "none", "max_tokens": 99},
        {"isolate_documents": "no"},
        {"eod_id": -1},
    ],
)
def test_wrong_options_are_named(options):
    with pytest.raises(tm.TokenmillError, match=next(iter(options))):
        tm.Causal(8, **options)


def test_the_plain_stream_does_not_import_numba_once_it_is_compiled(tmp_path):
    corpus = counting(tmp_path / "c", [30])
    next(tm.Loader(corpus, tm.Causal(4), batch_size=2))
    code = (
        "import sys, tokenmill as tm; next(tm.Loader(sys.argv[1], tm.Causal(4), batch_size=2));"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, corpus.path], check=True)
