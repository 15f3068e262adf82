from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write_corpus

import tokenmill as tm
from tokenmill.objectives.base import Text
from tokenmill.order.pieces import Pieces


def causal_reference(rows, masks):
    return {
        "input_ids": [row[:-1] for row in rows],
        "targets": [row[1:] for row in rows],
        "loss_mask": [mask[1:] for mask in masks],
        "position_ids": [list(range(len(row) - 1)) for row in rows],
    }


@settings(deadline=None, derandomize=True)
@given(
    st.integers(1, 9) | st.sampled_from([16, 24, 48, 160]),  # Some fill whole cache lines.
    st.integers(0, 4),
    st.integers(0, 2),
    st.sampled_from([np.uint8, np.int16, np.uint16, np.int32, np.int64]),
    st.booleans(),
)
def test_rows_equal_the_plain_version(seq_length, real, padding, dtype, masked):
    random = np.random.default_rng(seq_length)
    rows = random.integers(np.iinfo(dtype).max, size=(real, seq_length + 1), dtype=dtype)
    masks = random.integers(0 if masked else 1, 2, rows.shape, np.uint8)
    pieces = np.full(real, seq_length + 1), np.arange(real + 1), None, None
    text = Text(rows.ravel(), masks.ravel() if masked else None, *pieces)
    corpus = SimpleNamespace(special_ids={"eod": 2, "pad": 3})
    batch = tm.Causal(seq_length).builder(corpus)(text, real + padding)
    assert {key: value.tolist() for key, value in batch.items()} == causal_reference(
        rows.tolist() + [[3] * (seq_length + 1)] * padding,
        masks.tolist() + [[0] * (seq_length + 1)] * padding,
    )


def test_a_real_token_has_loss_even_if_padding_uses_its_id(tmp_path):
    corpus = write_corpus(tmp_path / "c", [[5, 6, 2], [5, 2]], vocab_size=8, eod=2)
    batch = next(tm.Loader(corpus, tm.Causal(4), batch_size=2, epochs=1))
    assert batch.targets.tolist() == [[6, 2, 5, 2], [2, 2, 2, 2]]
    assert batch.loss_mask.tolist() == [[1, 1, 1, 1], [0, 0, 0, 0]]


def test_a_corpus_shorter_than_a_row_is_refused(tmp_path):
    corpus = write_corpus(tmp_path / "short", [[1, 2], [3, 4]])
    with pytest.raises(tm.TokenmillError, match=r"short.* 4 tokens in 2 doc.*seq_length to 3"):
        tm.Loader(corpus, tm.Causal(4), batch_size=1)


@pytest.mark.parametrize("seq_length", [0, -1, 8.0, "8", True, None])
def test_a_bad_length_is_refused(seq_length):
    with pytest.raises(tm.TokenmillError, match="seq_length is"):
        tm.Causal(seq_length)


def test_a_corpus_loss_mask_follows_the_targets(tmp_path):
    documents = np.arange(200).reshape(20, 10)
    corpus = write_corpus(tmp_path / "c", documents.tolist(), masks=documents % 3 == 0)
    batch = next(tm.Loader(corpus.split("1,1,0")[1], tm.Causal(7), batch_size=20))
    assert (batch.loss_mask == (batch.targets % 3 == 0)).all()


@pytest.mark.parametrize("start", [-1, 7, 2**63 - 1])
def test_a_row_outside_the_tokens_is_not_read_in_place(start):
    builder = tm.Causal(3).builder(SimpleNamespace(special_ids={}))

    def in_place(start):
        starts = np.array([0, start])
        return builder.in_place(np.arange(10), None, Pieces(starts, None, None, starts, None), 2)

    assert in_place(6).targets.tolist() == [[1, 2, 3], [7, 8, 9]]
    assert in_place(start) is None
