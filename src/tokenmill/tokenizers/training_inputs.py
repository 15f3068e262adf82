"""`train_tokenizer`: streams inputs into a trainer, and saves what it learns."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.core.files import StrPath, storage_errors
from tokenmill.readers.inputs import find_inputs
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.records import Input, Position, Records
from tokenmill.tokenizers.base import MAIN_FILES, Tokenizer
from tokenmill.tokenizers.training import Training

_log = logging.getLogger(__name__)
_SKIPS_SHOWN = 10


def train_tokenizer(
    inputs: Any,
    output: StrPath | None = None,
    *,
    vocab_size: int,
    kind: str = "bpe",
    special_tokens: str | Sequence[str] = (),
    lowercase: bool = False,
    json_keys: str | Sequence[str] = ("text",),
    max_documents: int | None = None,
    on_bad_record: str = "fail",
    overwrite: bool = False,
    **reading: str | None,
) -> Tokenizer:
    """Learn a tokenizer from `inputs`, as `preprocess` reads them, and save it in `output`.

    The arguments are the flags of `tokenmill train-tokenizer`.
    """
    specials = _listed(special_tokens)
    how = Training(kind=kind, vocab_size=vocab_size, special_tokens=specials, lowercase=lowercase)
    if on_bad_record not in ("fail", "skip"):
        raise ConfigError(f"on_bad_record is {on_bad_record!r}. Give fail or skip.")
    if max_documents is not None:
        require_whole(1, max_documents=max_documents)
    sources = find_inputs(inputs, ReadOptions(**reading))
    old = [] if output is None else [p for name in MAIN_FILES if (p := Path(output, name)).exists()]
    if old and not overwrite:
        raise ConfigError(f"{old[0]} exists. Pass --overwrite, or name another folder.")

    reader = _Reader(_listed(json_keys), skip=on_bad_record == "skip")
    documents = islice(chain.from_iterable(map(reader.documents, sources)), max_documents)
    texts = (text for document in documents for text in document if text.strip())
    if (first := next(texts, None)) is None:
        cause = f": {reader.skipped:,} records were bad" if reader.skipped else ""
        raise DataError(f"There is no text in the input{cause}. Check it, and --json-keys.")
    if output is not None:  # Before the training, which can take hours.
        with storage_errors(output):
            Path(output).mkdir(parents=True, exist_ok=True)
    tokenizer = how.run(chain([first], texts))

    if reader.skipped:
        _log.warning("Bad records skipped: %s.", f"{reader.skipped:,}")
    if tokenizer.vocab_size < vocab_size:
        _log.warning("The text gave only %d of %d tokens.", tokenizer.vocab_size, vocab_size)
    if output is not None:
        for path in old:
            if path.name not in tokenizer.files():
                with storage_errors(path):
                    path.unlink()
        tokenizer.save(output)
    return tokenizer


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


class _Reader:
    def __init__(self, keys: list[str], *, skip: bool) -> None:
        self._keys, self._skip = keys, skip
        self.skipped = 0

    def documents(self, source: Input) -> Iterator[list[str]]:
        """The texts of each record, under all keys."""
        _log.info("Reading %s", source.name)
        for block in source.blocks(self._keys, Position()):
            records = block.decode()
            rows: list[tuple[int, str | list[str]]] = [*records.bad]
            rows += [(line, self._texts(records, row)) for row, line in enumerate(records.lines)]
            for line, found in sorted(rows, key=itemgetter(0)):  # Reading may stop at any record.
                if isinstance(found, str):
                    self._bad(f"{source.name}, line {line}: {found}")
                else:
                    yield found

    def _texts(self, records: Records, row: int) -> str | list[str]:
        """A row's texts, or why it is bad."""
        texts: list[str] = []
        for key in self._keys:
            value = records.columns[key][row]
            texts += value if isinstance(value, list) else [value]
            if not all(isinstance(text, str) for text in texts):
                return f"{key!r} is neither text nor a list of texts"
        return texts

    def _bad(self, problem: str) -> None:
        if not self._skip:
            raise DataError(
                f"{problem}. Fix it, or pass --on-bad-record skip to skip and count such records."
            )
        self.skipped += 1
        if self.skipped <= _SKIPS_SHOWN:
            _log.warning("Skipped %s.", problem)
