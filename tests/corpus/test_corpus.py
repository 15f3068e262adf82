import os
import pickle
import shutil
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pytest
from support import make_corpus, write_corpus

import tokenmill as tm
from tokenmill.core.errors import DataError
from tokenmill.corpus.documents import Documents
from tokenmill.corpus.index import index_parts
from tokenmill.corpus.manifest import InputEntry, read_manifest
from tokenmill.corpus.writer import CorpusWriter

DOCUMENTS = [[1, 2, 3], [], [4], [5, 6], []]


def listed(corpus):
    return [document.tolist() for document in corpus]


def test_documents_read_back_by_any_integer():
    corpus = write_corpus("c", DOCUMENTS, vocab_size=10, eod=9)
    assert (len(corpus), corpus.num_tokens, corpus.dtype) == (5, 6, np.uint16)
    assert listed(corpus) == DOCUMENTS
    assert corpus[-2].tolist() == corpus[np.uint8(3)].tolist() == [5, 6]
    assert (corpus.vocab_size, corpus.special_ids["eod"]) == (10, 9)
    assert corpus.tokenizer.decode(corpus[0]) == "1 2 3"
    assert corpus.documents_at(np.arange(6)).tolist() == [0, 0, 0, 2, 3, 3]
    assert corpus.loss_mask(0) is None
    for outside in (5, -6):
        with pytest.raises(IndexError, match="5 documents"):
            corpus[outside]


def test_a_document_is_the_callers_own_copy():
    corpus = write_corpus("c", DOCUMENTS)
    corpus[0][:] = 0
    assert corpus[0].tolist() == [1, 2, 3]


def test_masks_and_origins_follow_their_documents():
    corpus = write_corpus("c", [[1, 2], [3], [4, 5]], masks=[[0, 1], [1], [1, 0]])
    assert corpus.origin(-1) == tm.Origin("c.jsonl", 3)
    test = corpus.split("1,1,1")[2]
    assert (test.origin(0), test.loss_mask(0).tolist()) == (("c.jsonl", 3), [1, 0])


@pytest.mark.parametrize("path", ["c.bin", "c.idx", "c.json", Path("c")])
def test_any_of_its_files_names_a_corpus(path):
    write_corpus("c", DOCUMENTS)
    assert listed(tm.Corpus(path)) == DOCUMENTS


@pytest.mark.parametrize("path", ["web", ".", "wep_text_document"])
def test_a_wrong_path_suggests_the_corpus(path):
    write_corpus("web_text_document", DOCUMENTS)
    with pytest.raises(DataError, match=r"Did you mean .*web_text_document\?"):
        tm.Corpus(path)


def test_the_fingerprint_follows_content_and_not_the_name():
    corpus = write_corpus("a", [[1, 2], [3]])
    for extension in ("bin", "idx"):
        shutil.copy(f"a.{extension}", f"bare.{extension}")
    assert tm.Corpus("bare").fingerprint == corpus.fingerprint
    others = [[[1], [2, 3]], [[3], [1, 2]], [[1, 2], [4]], [[1, 2], [3], []]]
    prints = {write_corpus(f"o{n}", other).fingerprint for n, other in enumerate(others)}
    assert len(prints | {corpus.fingerprint, corpus.split("1,1")[0].fingerprint}) == 6


def test_shards_read_as_one_corpus():
    whole = write_corpus("whole", DOCUMENTS)
    entries = []
    for suffix, part in {"-0": DOCUMENTS[:2], "-1": DOCUMENTS[2:]}.items():
        write_corpus(f"c{suffix}", part)
        entries.append(
            msgspec.structs.replace(read_manifest(f"c{suffix}").shards[0], suffix=suffix)
        )
    inputs = [InputEntry("a", 0), InputEntry("b", 2)]
    manifest = msgspec.structs.replace(read_manifest("whole"), shards=entries, inputs=inputs)
    Path("c.json").write_bytes(manifest.to_json())
    corpus = tm.Corpus("c")
    assert (listed(corpus), corpus.fingerprint) == (DOCUMENTS, whole.fingerprint)
    assert corpus.read(np.array([1]), np.array([5])).tolist() == [2, 3, 4, 5]
    assert corpus.origin(3) == ("b", 2)
    corpus.verify()
    Path("c-1.bin").write_bytes(bytes(6))
    with pytest.raises(DataError, match=r"c-1\.bin: chunk 0.*documents 2 to 3, from b:1 to b:2"):
        corpus.verify()


@pytest.mark.parametrize("shard_tokens", [None, 40])
@pytest.mark.parametrize(("count", "longest"), [(0, 1), (5, 200), (300, 4), (300, 200)])
def test_any_ranges_read_as_slices_of_the_stream(tmp_path, shard_tokens, count, longest):
    rng = np.random.default_rng(count + longest)
    records = [{"ask": str(rng.random()), "text": str(n) * (n % 7)} for n in range(60)]
    whole = make_corpus(tmp_path, records, prompt_key="ask", shard_tokens=shard_tokens)
    for corpus in whole, whole.split("1,2,0")[1], whole.select(rng.permutation(60)[:40]):
        starts = rng.integers(corpus.num_tokens + 1, size=count)
        stops = np.minimum(starts + rng.integers(longest, size=count), corpus.num_tokens)
        for mask, read in (False, corpus.read), (True, corpus.read_mask):
            document = corpus.loss_mask if mask else corpus.__getitem__
            stream = np.concatenate([document(n) for n in range(len(corpus))]).tolist()
            expected = [stream[start:stop] for start, stop in zip(starts, stops, strict=True)]
            assert [view.tolist() for view in corpus.views(starts, stops, mask=mask)] == expected
            assert read(starts, stops).tolist() == [n for each in expected for n in each]


@pytest.mark.parametrize("shard_tokens", [None, 40])
def test_every_token_is_found_in_its_document(tmp_path, shard_tokens):
    texts = [str(n) * (n % 7 * (n % 5)) for n in range(61)]
    whole = make_corpus(tmp_path, texts, shard_tokens=shard_tokens, append_eod=False)
    for corpus in whole, *whole.split("1,2,1"), *map(whole.select, (range(1, 2), range(1, 3))):
        expected = [number for number, ids in enumerate(corpus) for _ in ids]
        assert corpus.documents_at(np.arange(corpus.num_tokens)).tolist() == expected


def test_a_pickle_holds_no_tokens_and_opens_from_another_folder():
    corpus = write_corpus("c", [[7] * 50_000, [1, 2]], vocab_size=10)
    assert corpus.tokenizer is not None
    valid = corpus.split("1,1")[1]
    pickled = pickle.dumps(valid)
    assert len(pickled) < 2000
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    twin = pickle.loads(pickled)
    assert (listed(twin), twin.fingerprint) == ([[1, 2]], valid.fingerprint)
    assert twin.tokenizer.vocab_size == 10
    twin.verify()


def test_a_replaced_corpus_still_reads_but_refuses_to_unpickle():
    corpus = write_corpus("c", DOCUMENTS)
    pickled = pickle.dumps(corpus)
    write_corpus("c", [[9]])
    assert listed(corpus) == DOCUMENTS
    with pytest.raises(DataError, match="replaced while in use"):
        pickle.loads(pickled)


def test_open_corpora_hold_no_file_descriptors():
    write_corpus("c", DOCUMENTS)
    before = len(os.listdir("/dev/fd"))
    corpora = [tm.Corpus("c") for _ in range(50)]
    assert len(os.listdir("/dev/fd")) < before + len(corpora)


def test_a_swapped_tokenizer_is_refused():
    write_corpus("c", DOCUMENTS, vocab_size=10)
    write_corpus("other", DOCUMENTS, vocab_size=11)
    shutil.copytree("other.tokenizer", "c.tokenizer", dirs_exist_ok=True)
    with pytest.raises(DataError, match=r"has another tokenizer .* than its manifest"):
        tm.Corpus("c").tokenizer  # noqa: B018


def test_an_id_past_16_bits_reads_back():
    corpus = write_corpus("c", [[1, 65_600]])
    assert (corpus.dtype, corpus[0].tolist()) == (np.int32, [1, 65_600])


def test_offsets_past_32_bits():
    lengths = [np.full(3, 600_000_000, np.int32)]
    parts = index_parts(np.dtype("<i4"), 3, 3, lambda: lengths, [np.ones(3, np.int64)])
    Path("c.idx").write_bytes(b"".join(parts))
    with open("c.bin", "wb") as sparse:
        sparse.seek(7_200_000_000 - 4)
        sparse.write((77).to_bytes(4, "little"))
    stored = np.fromfile("c.idx", "<i8", 3, offset=34 + 3 * 4)
    assert stored.tolist() == [0, 2_400_000_000, 4_800_000_000]
    corpus = tm.Corpus("c")
    end = np.array([1_800_000_000])
    assert corpus.read(end - 2, end).tolist() == [0, 77]
    assert corpus.documents_at(end - 1).tolist() == [2]
    assert corpus.split("1,1,1")[2].num_tokens == 600_000_000
    assert corpus.describe()["tokens"] == 1_800_000_000


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("size", [0, 10, 14])
def test_a_bin_of_the_wrong_size_does_not_open(bare, size):
    write_corpus("c", DOCUMENTS)
    if bare:
        os.remove("c.json")
    os.truncate("c.bin", size)
    with pytest.raises(DataError, match=rf"c\.bin is damaged: it has {size} bytes.* 12\. Copy"):
        tm.Corpus("c")


@pytest.mark.parametrize("extension", ["bin", "idx", "origins", "mask"])
def test_a_missing_file_is_named(extension):
    write_corpus("c", [[1]], masks=[[1]])
    os.remove(f"c.{extension}")
    with pytest.raises(tm.TokenmillError, match=rf"c\.{extension}"):
        tm.Corpus("c")


def test_a_sequence_past_the_index_s_32_bits_is_refused():
    tokens, one = np.broadcast_to(np.uint16(1), 2**31), np.ones(1, np.int64)
    with (
        closing(CorpusWriter(Path("stage"), tokens.dtype)) as writer,
        pytest.raises(DataError, match="sequence of 2,147,483,648 tokens"),
    ):
        writer.add(Documents(tokens, one * 2**31, one, one), "in.jsonl")
