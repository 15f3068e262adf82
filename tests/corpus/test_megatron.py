"""Agreement with Megatron's files and with its code."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from megatron.core.datasets.blended_megatron_dataset_config import (
    convert_split_vector_to_split_matrix,
    parse_and_normalize_split,
)
from megatron.core.datasets.indexed_dataset import IndexedDataset
from support import GOLDEN, write_corpus

import tokenmill as tm
from tokenmill.corpus.splits import split_ranges

FOLDER = GOLDEN / "megatron"
PAIRS = sorted(str(path.relative_to(FOLDER).with_suffix("")) for path in FOLDER.glob("*/*.idx"))
LEGACY = "2023/seed_lazy_content_document"  # megatron-core reads this layout no longer.


def megatron_documents(path, multimodal=False):
    theirs = IndexedDataset(str(path), multimodal=multimodal)
    sequences = [theirs[n][0] if multimodal else theirs[n] for n in range(len(theirs))]
    bounds = theirs.document_indices
    return [
        [token for sequence in sequences[bounds[n] : bounds[n + 1]] for token in sequence.tolist()]
        for n in range(len(bounds) - 1)
    ]


@pytest.mark.parametrize("pair", PAIRS)
def test_every_golden_pair_reads_as_in_megatron(pair):
    corpus = tm.Corpus(FOLDER / pair)
    twin = "2023/seed_content_document" if pair == LEGACY else pair
    expected = megatron_documents(FOLDER / twin, multimodal="multimodal" in pair)
    assert [document.tolist() for document in corpus] == expected
    assert (corpus.origin(0), corpus.tokenizer, corpus.vocab_size) == (None, None, None)
    assert corpus.describe()["tokens"] == sum(map(len, expected))
    assert "not checked" in " ".join(corpus.verify())


def test_megatron_reads_what_we_write():
    documents = [[1, 2], [], [70_000]]
    write_corpus("c", documents)
    assert megatron_documents("c") == documents


def test_a_strangers_json_beside_a_bare_pair_is_left_alone():
    for extension in ("bin", "idx"):
        shutil.copy(FOLDER / f"std/multimodal.{extension}", f"c.{extension}")
    Path("c.json").write_text('{"text": "the input"}\n{"text": "of the build"}\n')
    assert tm.Corpus("c")[1].tolist() == [4]


def test_splits_fall_where_megatrons_do():
    draw = random.Random(0)
    for _ in range(2000):
        weights = [
            draw.choice([0, 1, 0.1, draw.randrange(1000)]) for _ in range(draw.randint(0, 2))
        ]
        weights.insert(draw.randint(0, len(weights)), draw.randint(1, 999))
        spec, count = ",".join(map(str, weights)), draw.randrange(10 ** draw.randint(1, 10))
        matrix = convert_split_vector_to_split_matrix(parse_and_normalize_split(spec))
        expected = [
            ends and tuple(int(np.round(end * float(count))) for end in ends) for ends in matrix
        ]
        found = [None if r is None else (r.start, r.stop) for r in split_ranges(spec, count)]
        assert found == expected, (spec, count)


def test_splits_equal_the_golden_ranges():
    for case in json.loads((FOLDER / "gpt_samples.json").read_text())["cases"]:
        sequences = tm.Corpus(FOLDER / case["corpus"]).describe()["sequences"]
        expected = [part and range(*part["sequence_range"]) for part in case["splits"].values()]
        assert split_ranges(case["split"], sequences) == expected
