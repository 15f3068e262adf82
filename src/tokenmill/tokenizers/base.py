"""The one interface of every tokenizer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Ints, Tokens, offsets_of
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import StrPath, atomic_write, storage_errors


class Encoded(NamedTuple):
    """The ids of several texts, end to end."""

    ids: Tokens
    lengths: Ints

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> Encoded:
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls(np.fromiter(chain.from_iterable(rows), np.uint32, lengths.sum()), lengths)

    def rows(self) -> list[Tokens]:
        offsets = offsets_of(self.lengths).tolist()
        return list(map(self.ids.__getitem__, map(slice, offsets, offsets[1:])))

    def replacing(self, positions: Sequence[int], others: Encoded) -> Encoded:
        """These ids, with those of `others` in place of the texts at ascending `positions`."""
        offsets = offsets_of(self.lengths)
        pieces, start = [], 0
        for position, row in zip(positions, others.rows(), strict=True):
            pieces += [self.ids[start : offsets[position]], row]
            start = offsets[position + 1]
        lengths = self.lengths.copy()
        lengths[list(positions)] = others.lengths
        return Encoded(np.concatenate([*pieces, self.ids[start:]]), lengths)


class Tokenizer(ABC):
    """Text to ids and back. Get one from `load_tokenizer`."""

    vocab_size: int  # One more than the largest id, added tokens included.
    special_ids: Mapping[str, int]  # By role: eod, bos, eos, pad, unk, cls, sep, mask.
    control_ids: frozenset[int]  # Ids that come only from spelling out a special token.

    def encode(self, text: str) -> list[int]:
        """The text's own ids: nothing is added at either end."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]:
        if isinstance(texts, str):
            raise ConfigError("encode_batch takes a list of texts. For one text, call encode.")
        texts = list(texts)
        for number, text in enumerate(texts):
            if problem := text_problem(text):
                raise DataError(f"Text {number} {problem}. Repair it, or leave it out.")
        return [row.tolist() for row in self.encode_reference(texts).rows()]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, with special tokens spelled out."""
        values: list[int] = ids.tolist() if hasattr(ids, "tolist") else [int(i) for i in ids]
        for value in (min(values), max(values)) if values else ():
            if not 0 <= value < self.vocab_size:
                raise DataError(
                    f"Id {value} is outside this tokenizer's 0 to {self.vocab_size - 1}. "
                    "Decode with the tokenizer that made the ids."
                )
        return self._decode(values)

    def save(self, folder: StrPath) -> None:
        """Write the files that `load_tokenizer(folder)` reads."""
        with storage_errors(folder):
            Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in self.files().items():
            with atomic_write(Path(folder, name)) as file:
                file.write(content)

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the mapping from text to ids, whatever the files are called."""

    @abstractmethod
    def token_to_id(self, token: str) -> int | None: ...

    @abstractmethod
    def files(self) -> dict[str, bytes]: ...

    @abstractmethod
    def encode_reference(self, texts: list[str], *, literal: bool = False) -> Encoded:
        """The ids by definition. With `literal`, a special token's spelling is ordinary text."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def template(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer's makers put before and after a sequence."""
        return [], []


def text_problem(text: object) -> str | None:
    """Why `text` cannot be tokenized, as the end of a sentence; None if it can."""
    if not isinstance(text, str):
        return "is null" if text is None else f"is not text but of type {type(text).__name__}"
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            return f"holds a lone surrogate, U+{ord(text[error.start]):04X}"
    return None
