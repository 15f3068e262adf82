import pytest

import tokenmill as tm


@pytest.fixture
def bundle():
    train = tm.DataSet({"text": ["a b", "c"], "label": ["x", "y"]})
    labels = tm.Vocabulary(padding=None, unknown=None).from_dataset(train, field_name="label")
    return tm.DataBundle({"label": labels}, {"train": train, "test": tm.DataSet({"text": [""]})})


def test_an_unknown_name_lists_the_known_ones(bundle):
    with pytest.raises(KeyError, match=r"Did you mean train\?.* train, test"):
        bundle.get_dataset("trian")
    with pytest.raises(KeyError, match=r"no vocabulary 'words'.* label"):
        bundle.get_vocab("words")
    with pytest.raises(tm.TokenmillError, match="datasets="):
        tm.DataBundle(bundle.datasets)


def test_members_are_listed_and_deleted(bundle):
    assert bundle.get_vocab_names() == [name for name, _ in bundle.iter_vocabs()] == ["label"]
    assert bundle.delete_dataset("test").get_dataset_names() == ["train"]
    assert bundle.get_dataset("train").has_field("label")


def test_changes_go_to_every_member_with_the_field(bundle):
    found = bundle.apply_field(str.split, "text", "words")
    assert found == {"train": [["a", "b"], ["c"]], "test": [[]]}
    assert bundle.apply_field_more(lambda x: {"y": [ord(x)]}, "label").keys() == {"train"}
    bundle.add_seq_len("words").set_pad("y", -1).set_ignore("label", "text")
    bundle.apply_more(lambda row: {"n": row["seq_len"]})
    assert bundle.apply(lambda row: row["n"]) == {"train": [2, 1], "test": [0]}
    train, test = (dataset for _, dataset in bundle.iter_datasets())
    assert list(train.collator.input_fields) == ["y"] and test.collator.input_fields == {}
    assert test.collator.ignore_fields == {"text"}
    assert len(bundle.drop(lambda row: row["n"] < 2, inplace=False).get_dataset("train")) == 1
    assert len(train) == 2
    bundle.drop(lambda row: row["n"] < 2)
    assert (len(train), len(test)) == (1, 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda bundle, field: bundle.apply_field(len, field, "n"),
        lambda bundle, field: bundle.apply_field_more(dict, field),
        lambda bundle, field: bundle.copy_field(field, "n"),
        lambda bundle, field: bundle.rename_field(field, "n"),
        tm.DataBundle.add_seq_len,
        tm.DataBundle.delete_field,
        tm.DataBundle.set_pad,
        tm.DataBundle.set_ignore,
    ],
)
def test_a_field_that_no_member_has_raises(bundle, call):
    with pytest.raises(tm.TokenmillError, match=r"no field 'lable'\. Did you mean label\?"):
        call(bundle, "lable")


def test_a_field_can_be_required_of_all(bundle):
    with pytest.raises(KeyError, match="no field 'label' in the data set 'test'"):
        bundle.delete_field("label", ignore_miss_dataset=False)


def test_a_vocabulary_follows_its_field(bundle):
    assert bundle.rename_field("label", "target").get_vocab("target")["y"] == 1
    assert bundle.delete_field("target").vocabs == {}


def test_a_failure_in_one_member_changes_none(bundle):
    with pytest.raises(tm.TokenmillError, match="Data set 'test': Field 'text', row 0"):
        bundle.apply_field(lambda text: text[0], "text", "text")
    assert bundle.get_dataset("train")["text"] == ["a b", "c"]


def test_a_data_set_with_two_names_is_changed_once(bundle):
    bundle.set_dataset(bundle.get_dataset("test"), "dev")
    bundle.apply_field(lambda text: text + "!", "text", "text")
    assert bundle.get_dataset("dev")["text"] == ["!"]


def test_a_bundle_prints_its_members(bundle):
    assert "data set   | train | 2    | text, label" in str(bundle)
    assert "vocabulary" in bundle._repr_html_()
