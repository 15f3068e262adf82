"""BERT's ready-masked TFRecord files as batches."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import DataError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.core.keys import derive_key
from tokenmill.core.nested import NestedMap
from tokenmill.core.ranks import find_share
from tokenmill.objectives.masked import blank_rows
from tokenmill.order.permutation import permute, subkeys
from tokenmill.order.shuffle import ORDER_VERSION
from tokenmill.readers.example import decode_example
from tokenmill.readers.indexed import RecordFiles

_PER_TOKEN = {
    "input_ids": "input_ids",
    "input_mask": "attention_mask",
    "segment_ids": "token_type_ids",
}
_PER_MASK = ("masked_lm_positions", "masked_lm_ids", "masked_lm_weights")
_ADVICE = "Give files of BERT's pretraining examples, all of one length."


def bert_records(
    paths: StrPath | Sequence[StrPath],
    *,
    batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    epochs: int | None = None,
    first_step: int = 1,
    rank: int | None = None,
    world_size: int | None = None,
) -> Iterator[NestedMap]:
    """BERT's ready-masked TFRecord files as NumPy batches of `MaskedLM(sentence_pairs=True)`.

    As in a Loader, `batch_size` is global, `rank` and `world_size` default to the launcher's, and
    rows without loss fill up the last batch of `epochs`. `first_step` resumes. The files are read
    once to check and index them.
    """
    require_whole(1, batch_size=batch_size, first_step=first_step)
    require_whole(1, epochs=1 if epochs is None else epochs)
    require_whole(0, seed=seed)
    share = find_share(rank, world_size)
    share.require_even(batch_size)
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    files = BertExamples([f"tfrecord:{os.fspath(path)}" for path in listed])
    key, rows = derive_key("bert records", ORDER_VERSION, seed), share.rows(batch_size)

    def batches() -> Iterator[NestedMap]:
        for first in count((first_step - 1) * batch_size, batch_size):
            samples = first + np.arange(rows.start, rows.stop)
            if epochs is not None:
                if first >= epochs * len(files):
                    return
                samples = samples[samples < epochs * len(files)]
            passes, numbers = np.divmod(samples, len(files))
            if shuffle:
                numbers = permute(numbers, len(files), subkeys(key, passes))
            yield files.batch(numbers, len(rows))

    return batches()


class BertExamples:
    def __init__(self, patterns: list[str]) -> None:
        self._records = RecordFiles(patterns)
        self.fingerprint = self._records.fingerprint
        if not len(self):
            raise DataError(f"There is no record in {', '.join(patterns)}. {_ADVICE}")
        self.width = len(self._example(0, None)["input_ids"])

    def __len__(self) -> int:
        return len(self._records)

    def batch(self, indices: Ints, num_rows: int | None = None) -> NestedMap:
        num_rows = len(indices) if num_rows is None else num_rows
        batch, _ = blank_rows(num_rows, self.width, 0)
        batch["is_random"] = np.zeros(num_rows, np.int64)
        for row, number in enumerate(indices.tolist()):
            example = self._example(number, self.width)
            for feature, key in _PER_TOKEN.items():
                batch[key][row] = example[feature]
            batch["targets"][row] = example["input_ids"]
            [batch["is_random"][row]] = example["next_sentence_labels"]
            for place, token, weight in zip(*(example[name] for name in _PER_MASK), strict=True):
                if weight:
                    batch["targets"][row, place], batch["loss_mask"][row, place] = token, 1
        return batch

    def _example(self, number: int, width: int | None) -> dict[str, list[Any]]:
        record = self._records[number]
        try:
            return _checked(decode_example(record), width)
        except DataError as error:
            raise DataError(f"{self._records.place(number)}: {error}. {_ADVICE}") from None


def _checked(example: dict[str, list[Any]], width: int | None) -> dict[str, list[Any]]:
    width = len(example.get("input_ids", ())) if width is None else width
    masks = len(example.get(_PER_MASK[0], ()))
    sizes = dict.fromkeys(_PER_TOKEN, width) | dict.fromkeys(_PER_MASK, masks)
    for name, size in {**sizes, "next_sentence_labels": 1}.items():
        if name not in example:
            raise DataError(f"it has no {name}")
        kind = float if name == "masked_lm_weights" else int
        if len(example[name]) != size or not all(isinstance(n, kind) for n in example[name][:1]):
            raise DataError(f"its {name} is not a list of {size} of type {kind.__name__}")
    if not all(0 <= place < width for place in example["masked_lm_positions"]):
        raise DataError(f"a masked position is outside its {width} tokens")
    return example
