import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import GOLDEN, corpus_bytes, numbers_tokenizer, run_cli, tiny_tokenizer, write_corpus

import tokenmill as tm
from tokenmill.corpus import lazy

MEGATRON, LAZY = GOLDEN / "megatron", GOLDEN / "glm" / "lazy"


def pair(path):
    return corpus_bytes(path)["bin"], corpus_bytes(path)["idx"]


def ids(corpus):
    return [document.tolist() for document in corpus]


def masks(corpus):
    return [corpus.loss_mask(number).tolist() for number in range(len(corpus))]


def test_a_folder_merges_to_megatrons_bytes_in_string_order():
    os.mkdir("d")
    for name, copy in (("b", "x_10"), ("c", "x_2")):
        for end in ("bin", "idx"):
            shutil.copy(MEGATRON / f"std/corpus_{name}_text_document.{end}", f"d/{copy}.{end}")
    Path("d/notes.txt").touch()
    for _ in range(2):
        result = run_cli("merge", "--input", "d", "--output-prefix", "d/all", "--multimodal")
        assert (result.returncode, pair("d/all")) == (0, pair(MEGATRON / "std/merged"))
    assert "up to date" in result.stderr
    os.remove("d/x_2.idx")
    assert "x_2.idx does not exist" in run_cli("merge", "d", "--output-prefix", "e").stderr


def test_origins_masks_splits_and_the_tokenizer_are_kept():
    a = write_corpus("a", [[1, 2], [], [3]], vocab_size=9, eod=8, masks=[[0, 1], [], [0]])
    b = write_corpus("b", [[4], [5, 6]], vocab_size=9, eod=8)
    merged = tm.merge([tm.merge([a, b], "ab", shard_tokens=2).split("2,3")[1], "a.bin"], "m")
    assert ids(merged) == [[3], [4], [5, 6], [1, 2], [], [3]]
    assert masks(merged) == [[0], [1], [1, 1], [0, 1], [], [0]]
    places = [("a", 3), ("b", 1), ("b", 2), ("a", 1), ("a", 2), ("a", 3)]
    assert list(map(merged.origin, range(6))) == [(f"{name}.jsonl", n) for name, n in places]
    assert (merged.tokenizer_fingerprint, merged.special_ids["eod"]) == (a.tokenizer_fingerprint, 8)
    merged.verify()


def test_a_result_is_replaced_only_on_request_and_may_be_an_input():
    os.mkdir("d")
    write_corpus("d/a", [[1]])
    write_corpus("d/b", [[2]])
    with pytest.raises(tm.TokenmillError, match=r"exists.*--overwrite"):
        tm.merge(["d/a", "d/b"], "d/a")
    for sources in (["d/a", "d/b"], ["d/a", "d/b"], "d"):
        assert ids(tm.merge(sources, "d/a", overwrite=True)) == [[1], [2]]
    tm.merge("d/b", "m")
    write_corpus("d/b", [[3]])
    with pytest.raises(tm.TokenmillError, match="b has changed"):
        tm.merge("d/b", "m")


@pytest.mark.parametrize("end", ["bin", "mask", "origins"])
def test_damage_in_a_source_is_not_given_new_checksums(end):
    write_corpus("a", [[1] * 1_200_000, [2]], masks=[[1] * 1_200_000, [0]])
    np.memmap(f"a.{end}", np.uint8)[-1] ^= 1
    with pytest.raises(tm.TokenmillError, match=f"a.{end}: chunk . .*fails its checksum"):
        tm.merge("a", "m")
    assert not list(Path().glob("m*"))


def test_mixed_dtypes_need_a_tokenizer_that_holds_every_id():
    write_corpus("a", [[1]])
    write_corpus("b", [[70_000]])
    with pytest.raises(tm.TokenmillError, match="a holds uint16 and b holds int32"):
        tm.merge(["a", "b"], "m")
    with pytest.raises(tm.TokenmillError, match="b holds id 70000"):
        tm.merge(["a", "b"], "m", tokenizer=numbers_tokenizer(9))
    assert ids(tm.merge(["a", "b"], "m", tokenizer=numbers_tokenizer(70_001))) == [[1], [70_000]]


def test_modes_are_reachable_and_merge():
    source = MEGATRON / "std/multimodal"
    assert pair(tm.convert(source, "c").path) == pair(source)
    merged = tm.merge([source, write_corpus("plain", [[70_000], []]), source], "m")
    assert list(map(merged.modes, range(6))) == [[0, 1], [0], [0], [], [0, 1], [0]]
    assert ids(merged.sequences(4)) == [[1, 2, 3], [70000, 70001]]
    assert (merged.sequences(3), tm.Corpus("plain").modes(0)) == ([], None)


@pytest.mark.parametrize(
    "index", [*sorted(MEGATRON.glob("2023/*.idx")), *sorted(MEGATRON.glob("fast/*.idx"))]
)
def test_older_pairs_convert(index):
    old, new = tm.Corpus(index), tm.convert(index, "c")
    assert [ids(new.sequences(n)) for n in range(len(new))] == [
        ids(old.sequences(n)) for n in range(len(old))
    ]
    assert pair("c")[1].startswith(b"MMIDIDX")
    new.verify()


def test_a_legacy_pair_converts_in_place_to_todays_bytes():
    for end in ("bin", "idx"):
        shutil.copy(MEGATRON / f"2023/seed_lazy_content_document.{end}", f"c.{end}")
    tm.convert("c", "c", tokenizer=numbers_tokenizer(50_257), overwrite=True)
    assert pair("c") == pair(MEGATRON / "2023/seed_content_document")


@pytest.mark.parametrize("name", ["pairs", "keys"])
@pytest.mark.parametrize("run_items", [7, 1000])
def test_lazy_folders_convert_with_their_masks(name, run_items, monkeypatch):
    monkeypatch.setattr(lazy, "_RUN_ITEMS", run_items)
    with pytest.raises(tm.TokenmillError, match="tokenmill convert"):
        tm.Corpus(LAZY / f"{name}.lazy")
    assert run_cli("convert", LAZY / f"{name}.lazy", "--output-prefix", "c").returncode == 0
    corpus, expected = tm.Corpus("c"), json.loads((LAZY / "expected.json").read_text())[name]
    assert ids(corpus) == [document["tokens"] for document in expected]
    assert masks(corpus) == [document["loss_masks"] for document in expected]
    assert corpus.origin(2) == (str(LAZY / f"{name}.lazy"), 3)


def test_raw_text_is_encoded_field_by_field():
    with pytest.raises(tm.TokenmillError, match=r"holds text.*--tokenizer"):
        tm.convert(LAZY / "pairs_raw.lazy", "c")
    corpus = tm.convert(LAZY / "pairs_raw.lazy", "c", tokenizer=tiny_tokenizer())
    rows = map(json.loads, (LAZY / "pairs.jsonl").read_text(encoding="utf-8").splitlines())
    parts = [tiny_tokenizer().encode_batch([row["prompt"], row["text"]]) for row in rows]
    assert ids(corpus) == [prompt + text for prompt, text in parts]
    assert masks(corpus) == [[0] * len(prompt) + [1] * len(text) for prompt, text in parts]


def write_lazy(folder, **fields):
    os.makedirs(folder)
    for name, rows in fields.items():
        np.array([value for row in rows for value in row], "<i4").tofile(f"{folder}/{name}")
        Path(f"{folder}/{name}.len.pkl").write_bytes(pickle.dumps(list(map(len, rows))))


def test_a_scatter_folder_converts_in_the_order_of_its_numbers():
    for number in range(11):
        write_lazy(f"x.scatter/{number}.lazy", prompt=[[], []], text=[[number], []])
    assert ids(tm.convert("x.scatter", "c"))[::2] == [[number] for number in range(11)]
    shutil.rmtree("x.scatter/4.lazy")
    with pytest.raises(tm.TokenmillError, match=r"4\.lazy is missing"):
        tm.convert("x.scatter", "d")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": [[1, 2]], "mask": [[1, 2]]}, "does not fit"),
        ({"text": [[1, 2]], "mask": [[2**31 - 1, 3 - 2**31]]}, "does not fit"),
        ({"text": [[1], [2]], "prompt": [[1]]}, "different numbers"),
        ({"text": [[-1]]}, "negative id"),
        ({"text": []}, "no documents"),
    ],
)
def test_a_damaged_lazy_folder_is_refused(fields, cause):
    write_lazy("x.lazy", **fields)
    with pytest.raises(tm.TokenmillError, match=cause):
        tm.convert("x.lazy", "c")


@pytest.mark.parametrize(
    "content",
    [
        b"cos\nmkdir\n(S'ran'\ntR.",
        b"\x80\x05\x96" + (2**36).to_bytes(8, "little"),  # A huge bytearray.
        b"\x80\x04\x8e" + (2**62).to_bytes(8, "little"),
        b"\x80\x04])r\xff\xff\xff\x7fa.",  # A huge memo index.
        b"\x80\x04})" + b"2\x86" * 200 + b"Ns.",  # A key of 2**200 tuples.
        b"\x80\x04()" + b"\x85" * 200_000 + b"\x91.",  # A key too deep for the C stack.
        b"\x80\x04\x82\x01.",
        *map(pickle.dumps, ([3], [-1, 3], [True, True], [2**64, 2], [2.0], (2,), [[2]])),
        b"",
    ],
    ids=lambda content: content[:12].hex(),
)
def test_a_hostile_index_is_refused_at_once(content):
    write_lazy("x.lazy", text=[[1, 2]])
    Path("x.lazy/text.len.pkl").write_bytes(content)
    with pytest.raises(tm.TokenmillError, match=r"text\.len\.pkl"):
        tm.convert("x.lazy", "c")
    assert not os.path.exists("ran")


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("lengths", [[], [7], [0, 255, 256, 2**16, 2**31, 2**40] * 9000])
def test_lengths_of_every_protocol_are_read(lengths, protocol):
    assert lazy._pickled_lengths(pickle.dumps(lengths, protocol)) == lengths


@pytest.mark.parametrize("tokenizer", [None, numbers_tokenizer(9)])
def test_only_the_text_of_a_multimodal_pair_is_held_to_the_vocabulary(tokenizer):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    def write(name, text):
        builder = IndexedDatasetBuilder(f"{name}.bin", np.int32, multimodal=True)
        builder.add_document([*text, -7, 2**30], [len(text), 2], [0, 1])
        builder.finalize(f"{name}.idx")
        return name

    tm.Corpus(write("good", [1, 2])).verify()
    converted = tm.convert("good", "c", tokenizer=tokenizer)
    assert ids(converted) == [[1, 2, -7, 2**30]] and converted.verify()
    with pytest.raises(tm.TokenmillError, match="id -2 is outside"):
        tm.Corpus(write("bad", [1, -2])).verify()
