import numpy as np
import pytest

import tokenmill as tm
from tokenmill.core.errors import DataError


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_size": 3}, "<pad> <unk> a c b"),
        ({"min_freq": 2}, "<pad> <unk> a c"),
        ({"padding": None}, "<unk> a c b d"),
        ({"padding": None, "unknown": None}, "a c b d"),
        ({"unknown": "c", "max_size": 2}, "<pad> c a b"),
    ],
)
def test_words_follow_by_count_then_by_appearance(settings, words):
    vocab = tm.Vocabulary(**settings).update(list("bacadc"))
    assert list(vocab) == [(word, index) for index, word in enumerate(words.split())]
    assert [vocab.to_word(np.int64(n)) for n in range(len(vocab))] == words.split()


def test_fastnlps_other_names():
    vocab = tm.Vocabulary().add_word("a").add_word_lst(["b", "b"])
    assert vocab.idx2word == {0: "<pad>", 1: "<unk>", 2: "b", 3: "a"}
    assert (vocab.padding_idx, vocab.has_word("a"), vocab.has_word("c")) == (0, True, False)


def test_given_ids_never_change_and_printing_gives_none():
    vocab = tm.Vocabulary(max_size=3).add("a")
    assert "2  | a     | 1" in str(vocab)
    assert vocab.update("bb").add("bb")["a"] == 3
    vocab.update(list("ccccdddddd"))
    assert [vocab[word] for word in ("bb", "a", "d", "c")] == [2, 3, 4, vocab.unknown_idx]
    for index in (-1, 5, 1.0):
        with pytest.raises(IndexError, match="from 0 to 4"):
            vocab.to_word(index)


def test_fields_are_indexed_in_their_shape_even_with_empty_lists():
    data = tm.DataSet({"a": ["x y", "z"], "b": [[], ["z"]], "c": [[[], ["z", "w"]], [["w"]]]})
    vocab = tm.Vocabulary().from_dataset(data, field_name=["a", "b", "c"])
    vocab.index_dataset(data, field_name="a", new_field_name="ids")
    vocab.index_dataset(data, field_name=["b", "c"])
    assert list(data) == [
        {"a": "x y", "b": [], "c": [[], [2, 3]], "ids": 4},
        {"a": "z", "b": [2], "c": [[3]], "ids": 2},
    ]
    with pytest.raises(DataError, match=r"Field 'b', row 1: .* do not index it again"):
        vocab.index_dataset(data, field_name="b")


def test_an_unknown_label_names_its_row_and_changes_nothing():
    train, dev = tm.DataSet({"y": ["good", "bad"]}), tm.DataSet({"y": ["bad", "god"]})
    vocab = tm.Vocabulary(padding=None, unknown=None).from_dataset(train, field_name="y")
    with pytest.raises(DataError, match=r"'y', row 1 of data set 2: 'god' .* Did you mean 'good'"):
        vocab.index_dataset(train, dev, field_name="y")
    assert train["y"] == ["good", "bad"]


@pytest.mark.parametrize("missing", [None, float("nan")])
def test_a_missing_label_is_no_word(missing):
    vocab = tm.Vocabulary()
    with pytest.raises(DataError, match="Field 'y', row 1: A value is missing"):
        vocab.from_dataset(tm.DataSet({"y": ["a", missing]}), field_name="y")
    assert "a" not in vocab


def test_words_seen_only_outside_training_are_flagged():
    train, dev = tm.DataSet({"w": [["a", "b"]]}), tm.DataSet({"w": [["b", "c", "d"]]})
    vocab = tm.Vocabulary().from_dataset(train, field_name="w", no_create_entry_dataset=dev)
    vocab.add("d")
    assert [word for word, _ in vocab if vocab.is_no_create_entry(word)] == ["c"]
