import contextlib
import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from support import GOLDEN, run_cli, write_corpus

import tokenmill as tm
from tokenmill.core.errors import DataError


def flip(path, at, bits=1):
    with open(path, "r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ bits]))


def refusal(path="c"):
    result = run_cli("verify", path)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def copy_pair(name):
    for extension in ("bin", "idx"):
        shutil.copyfile(GOLDEN / "megatron" / f"{name}.{extension}", f"c.{extension}")


@pytest.fixture
def three_chunks():
    return write_corpus("c", np.ones((1500, 1000), int), vocab_size=4, masks=np.ones((1500, 1000)))


def test_a_whole_corpus_passes(three_chunks):
    result = run_cli("verify", "c")
    assert result.returncode == 0
    assert "c: OK" in result.stdout and "6 files match" in result.stdout


@pytest.mark.parametrize(
    ("file", "at", "expected"),
    [
        (
            "c.bin",
            1_500_000,
            "c.bin: chunk 1 (bytes 1,048,576 to 2,097,151) fails its checksum; "
            "it holds documents 524 to 1048, from c.jsonl:525 to c.jsonl:1049\n",
        ),
        ("c.bin", 2_999_999, "chunk 2 (bytes 2,097,152 to 2,999,999)"),
        ("c.mask", 1_200_000, "documents 1048 to 1499, from c.jsonl:1049 to c.jsonl:1500\n"),
        ("c.origins", 0, "it holds documents 0 to 1499\n"),
        ("c.tokenizer/tokenizer_config.json", 0, "tokenizer_config.json: chunk 0"),
    ],
)
def test_a_flipped_byte_is_found_and_placed(three_chunks, file, at, expected):
    flip(file, at)
    message = refusal()
    assert expected in message and message.count("fails its checksum") == 1


def test_a_damaged_chunk_of_the_index_names_its_documents():
    write_corpus("c", np.ones((120_000, 1), int))
    flip("c.idx", 2_200_000)  # The boundaries start at byte 1,440,034.
    assert "c.idx: chunk 2" in refusal() and "documents 82138 to 119999" in refusal()


def test_every_damaged_file_is_listed(three_chunks):
    flip("c.bin", 0)
    os.remove("c.tokenizer/tokenizer_config.json")
    os.truncate("c.tokenizer/tokenizer.json", 5)
    for part in ("c.bin: chunk 0", "tokenizer_config.json is missing", "has 5 bytes"):
        assert part in refusal()


def test_an_id_outside_the_vocabulary_is_placed():
    write_corpus("c", [[1], [], [10, 2]], vocab_size=10)
    assert "id 10 is outside 0 to 9, in document 2, from c.jsonl:3" in refusal()


def test_a_bare_pair_says_what_went_unchecked_and_fails_on_a_negative_id():
    copy_pair("std/multimodal")
    result = run_cli("verify", "c")
    assert result.returncode == 0 and "Checksums: not checked" in result.stdout
    flip("c.bin", 23, 0x80)
    assert "is outside any vocabulary, in document 1\n" in refusal()


@pytest.mark.parametrize("pair", ["std/sent_bert_text_sentence", "2023/seed_lazy_content_document"])
def test_no_damage_to_a_bare_index_crashes_or_changes_tokens_unseen(pair):
    copy_pair(pair)
    tokens = np.concatenate(list(tm.Corpus("c"))).tolist()
    for at in range(os.path.getsize("c.idx")):
        for bits in (0x01, 0x80):
            flip("c.idx", at, bits)
            with contextlib.suppress(tm.TokenmillError):
                list(tm.Corpus("c"))
            with contextlib.suppress(tm.TokenmillError):
                tm.Corpus("c").verify()
                assert np.concatenate(list(tm.Corpus("c"))).tolist() == tokens
            flip("c.idx", at, bits)
    for size in reversed(range(os.path.getsize("c.idx"))):
        os.truncate("c.idx", size)
        with pytest.raises(DataError, match=r"c\.idx"):
            tm.Corpus("c")


def test_boundaries_whose_differences_overflow_are_out_of_order():
    write_corpus("c", [[1], [2], [3]])
    os.remove("c.json")
    index = Path("c.idx").read_bytes()
    Path("c.idx").write_bytes(index[:-24] + struct.pack("<3q", 2**63 - 1, -2, 3))
    assert "out of order" in refusal()


@pytest.mark.parametrize(
    ("keys", "value", "expected"),
    [
        (["version"], 2, "Upgrade tokenmill"),
        (["tokens"], 4, "counts"),
        (["dtype"], "int32", "dtype"),
        (["build", "options"], 3, "not an object"),
        (["shards"], [], "length >= 1"),
        (["shards", 0, "suffix"], "/../other", "suffix"),
        (["shards", 0, "sequences"], 3, "counts"),
        (["shards", 0, "content"], "0" * 16, "content hash"),
        (["shards", 0, "files"], {}, "lists no `bin`"),
        (["shards", 0, "files", "bin", "chunks"], "", "do not cover"),
        (["inputs", 0, "first_document"], 3, "out of order"),
        (["tokenizer", "vocab_size"], 11, "another tokenizer"),
        (["tokenizer", "special_ids", "eod"], 10, "outside the vocabulary"),
    ],
)
def test_a_changed_manifest_is_refused(keys, value, expected):
    write_corpus("c", [[1, 2], [3]], vocab_size=10, eod=9)
    place = manifest = json.loads(Path("c.json").read_text())
    for key in keys[:-1]:
        place = place[key]
    place[keys[-1]] = value
    Path("c.json").write_text(json.dumps(manifest))
    assert expected in refusal()


@pytest.mark.parametrize("content", [b"", b"\xff\xfe", b"[" * 100_000, b'{"version": 1'])
def test_an_unreadable_manifest_does_not_pass_for_a_bare_pair(content):
    write_corpus("c", [[1]])
    Path("c.json").write_bytes(content)
    assert "c.json is damaged" in refusal()


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="needs Linux")
def test_a_pass_leaves_the_tokens_out_of_resident_memory():
    corpus = write_corpus("c", np.ones((40, 1 << 20), np.uint16), vocab_size=2)
    assert sum(int(run.tokens.sum()) for run in corpus.store.runs()) == 40 << 20
    mapping = Path("/proc/self/smaps").read_text().partition(os.path.abspath("c.bin"))[2]
    assert int(mapping.partition("Rss:")[2].split()[0]) < 20_000  # Of 81,920 kB.
