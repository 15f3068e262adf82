import json

import numpy as np
import pytest
from support import GOLDEN, write_corpus

import tokenmill as tm


def test_windows_and_attention_equal_glms(tmp_path):
    want = json.loads((GOLDEN / "glm" / "xl_windows.json").read_text())
    tokens, masks = ([d[key] for d in want["documents"]] for key in ("tokens", "loss_masks"))
    corpus = write_corpus(tmp_path / "c", tokens, vocab_size=40, eod=want["eos"], masks=masks)
    length, memory = want["seq_length"], want["mem_length"]
    loader = tm.Loader(corpus, tm.CausalStreams(length), batch_size=1, epochs=1)
    batches, remembered = list(loader), np.full(memory, -1)
    for ours, theirs in [("input_ids", "tokens"), ("targets", "targets"), ("loss_mask",) * 2]:
        assert [b[ours][0].tolist() for b in batches] == want[theirs]
    back = np.arange(length)[:, None] - np.arange(-memory, length)
    for batch, rows in zip(batches, want["attention_mask"], strict=True):
        segments = batch.segment_ids[0]
        columns = np.concatenate([remembered, segments])
        seen = (segments[:, None] == columns) & (back >= 0) & (back < length)
        theirs = np.array([[cell == "1" for cell in row] for row in rows])
        assert (seen == theirs)[segments > 0].all()
        remembered = columns[-memory:]


def test_each_row_continues_itself_until_the_corpus_ends(tmp_path):
    corpus = write_corpus(tmp_path / "c", np.arange(1, 41).reshape(5, 8).tolist())
    loader = tm.Loader(corpus, tm.CausalStreams(4), batch_size=3)
    batches = [next(loader) for _ in range(12)]
    for step, batch in enumerate(batches):
        windows = (step + np.array([0, 3, 6])) % 10
        assert (batch.input_ids == windows[:, None] * 4 + np.arange(1, 5)).all()
        assert (batch.reset == ((windows == 0) | (step == 0))).all()
        assert (batch.loss_mask == (batch.input_ids % 8 > 0)).all()
    with pytest.raises(tm.TokenmillError, match="too few for 11 streams"):
        tm.Loader(corpus, tm.CausalStreams(4), batch_size=11)


def test_a_stored_eod_is_predicted_once(tmp_path):
    corpus = write_corpus(tmp_path / "c", [[5, 6, 2], [7, 2]], vocab_size=9, eod=2)
    batch = next(tm.Loader(corpus, tm.CausalStreams(5), batch_size=1))
    assert batch.targets[batch.loss_mask > 0].tolist() == [6, 2, 2]
