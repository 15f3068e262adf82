"""Which documents a split gets, and what it can leave on disk."""

from __future__ import annotations

import re
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import StrPath, atomic_write, storage_errors
from tokenmill.corpus.view import CorpusView

SPLIT_NAMES = ("train", "validation", "test")
# The backslash, and all that `str.splitlines` takes for the end of a line.
_ESCAPES = {ord(each): ascii(each)[1:-1] for each in "\\\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"}


def _weights(spec: str) -> list[str]:
    words = re.split(r"[\s,/:;]+", str(spec).strip(" ,[]()"))
    if len(words) > 3 or not all(re.fullmatch(r"\d{1,30}(\.\d*)?|\.\d+", word) for word in words):
        raise ConfigError(
            f"The split {spec!r} is not one to three weights. Write it like 949,50,1 "
            "(train, validation, test)."
        )
    if not any(map(float, words)):
        raise ConfigError(f"Every weight of the split {spec!r} is 0. Write it like 949,50,1.")
    return words


def split_weights(spec: str) -> list[float]:
    return [*map(float, _weights(spec)), 0.0, 0.0][:3]


def split_ranges(spec: str, count: int) -> list[range | None]:
    """Which of `count` items the train, validation and test splits own; None for weight 0."""
    weights = split_weights(spec)
    total = weights[0] + weights[1] + weights[2]  # Not `sum`, which rounds otherwise from 3.12 on.
    shares = accumulate((weight / total for weight in weights), initial=0.0)
    edges = pairwise(round(share * count) for share in shares)
    return [range(*edge) if weight else None for edge, weight in zip(edges, weights, strict=True)]


def glm_split_ranges(spec: str, count: int) -> list[range | None]:
    """The same by GLM's rule: edges round down, and weights under 1 leave the rest to the next.

    The fractions are exact, so no item is lost or shared.
    """
    weights = [Fraction(word) for word in _weights(spec)]
    weights = [*weights, max(1 - sum(weights, Fraction()), Fraction()), Fraction()][:3]
    edges = pairwise(part * count // sum(weights) for part in [Fraction(), *accumulate(weights)])
    return [range(*edge) if weight else None for edge, weight in zip(edges, weights, strict=True)]


def save_permutation(path: StrPath, permutation: Ints) -> None:
    with atomic_write(path) as file:
        np.save(file, permutation, allow_pickle=False)


def load_permutation(path: StrPath, corpus: CorpusView) -> Ints:
    remedy = "Name a file that save_splits wrote for this corpus."
    with storage_errors(path):
        try:
            # Mapped, so that a damaged header cannot ask for more memory than the file holds.
            saved = np.lib.format.open_memmap(path, mode="r")
        except (ValueError, EOFError, OverflowError):
            raise DataError(f"{path} is not a whole .npy file of numbers. {remedy}") from None
    if saved.dtype.kind not in "iu" or saved.shape != (len(corpus),):
        raise DataError(
            f"{path} holds {saved.dtype.name} in the shape {saved.shape}, and {corpus.name} "
            f"needs one whole number for each of its {len(corpus):,} documents. {remedy}"
        )
    permutation = np.array(saved, np.int64)
    if not np.array_equal(np.sort(permutation), np.arange(len(corpus))):
        raise DataError(
            f"{path} does not name each document from 0 to {len(corpus) - 1:,} once, so the "
            f"splits would overlap or lose documents. {remedy}"
        )
    return permutation


def save_text(path: StrPath, test: CorpusView | None) -> None:
    """One decoded document on each line, with its line breaks and backslashes escaped."""
    if test is None:
        raise ConfigError(
            f"save_test_data names {path}, and there is no test split. Give the split a third "
            "weight, as in 949,50,1."
        )
    if test.tokenizer is None:
        raise ConfigError(
            f"save_test_data needs text, and {test.path} records no tokenizer. "
            "Add one with tokenmill convert --tokenizer."
        )
    with atomic_write(path) as file:
        for ids in test:
            file.write(test.tokenizer.decode(ids).translate(_ESCAPES).encode() + b"\n")
