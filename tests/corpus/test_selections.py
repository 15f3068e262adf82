import json
import pickle
import shutil

import numpy as np
import pytest
from support import GOLDEN, make_corpus, tiny_tokenizer, write_corpus

import tokenmill as tm
from tokenmill.corpus.splits import glm_split_ranges

TEXTS = [f"Line {n} says" + " more" * (n % 7) + ("\nand \\ on" if n % 2 else "") for n in range(60)]


def listed(corpus):
    return [ids.tolist() for ids in corpus]


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("web"), TEXTS, shard_tokens=200)


@pytest.mark.parametrize("case", json.loads((GOLDEN / "glm" / "splits.json").read_text()))
def test_shuffled_splits_are_glms(tmp_path, case):
    corpus = write_corpus(tmp_path / "c", [[n] for n in range(case["documents"])])
    parts = corpus.split(case["split"], shuffle=True)
    assert [part and [int(ids[0]) for ids in part] for part in parts] == case["indices"]


@pytest.mark.parametrize("spec", ["949,50,1", "1000,1,1", "0.7", "0.1,0.2", ".3/.3/.3", "1,0,1"])
def test_glms_rule_neither_loses_nor_shares_a_document(spec):
    for count in range(300):
        assert [n for part in glm_split_ranges(spec, count) for n in part or ()] == [*range(count)]


def test_one_share_is_not_shuffled_and_an_empty_split_is_reported(web):
    assert listed(web.split("1", shuffle=True)[0]) == listed(web)
    with pytest.raises(tm.TokenmillError, match=r"validation split .* is empty"):
        web.split("1000,1,1", shuffle=True)
    with pytest.raises(tm.TokenmillError, match="only with shuffle"):
        web.split("8,1,1", seed=3)


def test_a_saved_permutation_gives_the_same_splits_and_wins_over_saving(web, tmp_path):
    saved = web.split("8,1,1", seed=5, save_splits=tmp_path / "p.npy")
    loaded = web.split("8,1,1", load_splits=tmp_path / "p.npy", save_splits=tmp_path / "q.npy")
    assert [part.fingerprint for part in saved] == [part.fingerprint for part in loaded]
    assert saved[0].fingerprint != web.split("8,1,1", shuffle=True)[0].fingerprint
    assert listed(saved[2]) == [web[n].tolist() for n in np.load(tmp_path / "p.npy")[54:]]
    assert not (tmp_path / "q.npy").exists()


@pytest.mark.parametrize(
    "content",
    [np.arange(59), np.zeros(60, int), np.arange(60.0), np.arange(60).astype(object), b""],
)
def test_a_bad_permutation_is_refused(web, tmp_path, content):
    path = tmp_path / "p.npy"
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(tm.TokenmillError, match=r"p\.npy"):
        web.split("8,1,1", load_splits=path)


def test_test_text_has_a_line_for_each_document(web, tmp_path):
    test = web.split("1,0,1", shuffle=True, save_test_data=tmp_path / "test.txt")[2]
    lines = (tmp_path / "test.txt").read_bytes().splitlines()
    assert [line.decode("unicode_escape") for line in lines] == list(
        map(web.tokenizer.decode, test)
    )


def test_a_selection_reads_any_range_with_its_mask(tmp_path):
    random = np.random.default_rng(0)
    documents = [random.integers(0, 99, size).tolist() for size in random.integers(0, 6, 50)]
    corpus = write_corpus(tmp_path / "c", documents, masks=[np.array(d) % 2 for d in documents])
    chosen = random.permutation(50)[:40]
    view = corpus.select(chosen).select(range(3, 38))
    stream = [token for n in chosen[3:38] for token in documents[n]]
    starts, stops = np.sort(random.integers(0, len(stream) + 1, (2, 200)), axis=0)
    expected = [token for a, b in zip(starts, stops, strict=True) for token in stream[a:b]]
    assert view.read(starts, stops).tolist() == expected
    assert view.read_mask(starts, stops).tolist() == [token % 2 for token in expected]
    assert view.sequence_lengths().tolist() == [len(ids) for ids in view if len(ids)]


@pytest.mark.parametrize("documents", [[], [60], [-1], [0.5], range(61), range(0), [[1]]])
def test_select_refuses_what_is_not_a_document(web, documents):
    with pytest.raises(tm.TokenmillError, match="0 to 59"):
        web.select(documents)


def test_a_shuffled_split_loads_traces_merges_and_pickles(web, tmp_path):
    train = web.split("8,1,1", shuffle=True)[0]
    loader = tm.Loader(train, tm.Causal(16), batch_size=4)
    for row, pieces in zip(next(loader).input_ids, loader.trace(1), strict=True):
        ids = np.concatenate([p.corpus[p.document][p.start : p.stop] for p in pieces])
        assert ids[:16].tolist() == row.tolist()
        for piece in pieces:
            assert web.tokenizer.decode(piece.corpus[piece.document][:-1]) == TEXTS[piece.line - 1]
    merged = tm.merge([train], tmp_path / "merged")
    assert listed(merged) == listed(train) == listed(pickle.loads(pickle.dumps(train)))
    assert list(map(merged.origin, range(48))) == list(map(train.origin, range(48)))
    assert merged.describe()["lengths"] == train.describe()["lengths"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Causal", {"packing": "whole"}),
        ("Causal", {"inter_document_masking": True}),
        ("MaskedLM", {"mask_id": 1}),
    ],
)
def test_objectives_read_a_shuffled_split_as_they_read_its_copy(web, tmp_path, name, options):
    train = web.split("8,1,1", shuffle=True)[0]
    view, copy = (
        tm.Loader(corpus, getattr(tm, name)(32, **options), batch_size=4, epochs=1)
        for corpus in (train, tm.merge([train], tmp_path / "copy"))
    )
    assert [b.input_ids.tolist() for b in view] == [b.input_ids.tolist() for b in copy]


def test_a_corpus_in_memory_outlives_its_files(tmp_path):
    mapped = make_corpus(tmp_path / "gone", TEXTS)
    held, expected = tm.Corpus(mapped.path, in_memory=True), listed(mapped)
    with open(f"{mapped.path}.bin", "r+b") as file:
        file.write(bytes(100))
    shutil.rmtree(tmp_path / "gone")
    assert held.describe()["documents"] == 60
    assert listed(held) == expected


def test_a_corpus_from_texts_equals_a_built_one(web, tmp_path):
    made = tm.corpus_from_texts(TEXTS, tiny_tokenizer(), append_eod=True)
    made = pickle.loads(pickle.dumps(made))
    assert (made.fingerprint, made.origin(3).line) == (web.fingerprint, 4)
    assert made.tokenizer.decode(made[2][:-1]) == TEXTS[2]
    assert "content hash" in made.select([1]).verify()[1]
    assert listed(tm.merge([made], tmp_path / "kept")) == listed(web)
