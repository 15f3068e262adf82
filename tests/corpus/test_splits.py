import numpy as np
import pytest
from support import write_corpus

import tokenmill as tm
from tokenmill.core.errors import ConfigError, DataError


def marked(count):
    """Every token of document d is d."""
    return write_corpus("c", [[number] * 8 for number in range(count)])


def test_an_empty_split_is_named_with_its_counts():
    corpus = marked(10)
    with pytest.raises(DataError, match=r"validation split .* 0 documents and 0 tokens, of 10 doc"):
        corpus.split("9998,1,1")
    assert corpus.split("9998,1,1", allow_empty=["validation", "test"])[1:] == (None, None)


def test_a_weight_of_zero_gives_none():
    train, valid, test = marked(10).split("8,0,2")
    assert (len(train), valid, [document[0] for document in test]) == (8, None, [8, 9])


def test_a_split_ends_at_its_own_edges_and_splits_again():
    valid = marked(100).split("80,10,10")[1]
    assert (valid[-1][0], valid.origin(0).line, valid.num_tokens) == (89, 81, 80)
    assert [document[0] for document in valid.split("4,1")[1]] == [88, 89]
    with pytest.raises(IndexError):
        valid[10]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("seq_length", [4, 7])
def test_no_sample_crosses_a_split(seed, seq_length):
    owned = [range(80), range(80, 90), range(90, 100)]
    for part, documents in zip(marked(100).split("80,10,10"), owned, strict=True):
        rows = 3 * part.num_tokens // seq_length
        batch = next(tm.Loader(part, tm.Causal(seq_length), batch_size=rows, seed=seed))
        assert np.unique([batch.input_ids, batch.targets]).tolist() == list(documents)


@pytest.mark.parametrize("spec", ["", "a,b", "1,2,3,4", "-1,2", "0,0,0", "nan", "1e999", "9" * 400])
def test_a_wrong_split_string_shows_a_right_one(spec):
    with pytest.raises(ConfigError, match="949,50,1"):
        marked(3).split(spec)
