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
from tokenmill.readers.records import BadRecord, BadRecords, Input, InputPosition, Records
from tokenmill.readers.tally import Tally
from tokenmill.tokenizers.base import MAIN_FILES, Tokenizer
from tokenmill.tokenizers.training import Training

_log = logging.getLogger(__name__)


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
    input_format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quoting: str | None = None,
    records_key: str | None = None,
    document_per: str | None = None,
) -> Tokenizer:
    """Learn a tokenizer from `inputs`, as `preprocess` reads them, and save it in `output`.
    The keyword arguments are the flags of `tokenmill train-tokenizer`.
    """
    specials = _listed(special_tokens)
    how = Training(kind=kind, vocab_size=vocab_size, special_tokens=specials, lowercase=lowercase)
    bad = BadRecords(on_bad_record)
    if max_documents is not None:
        require_whole(1, max_documents=max_documents)
    reading = ReadOptions(
        input_format=input_format,
        encoding=encoding,
        delimiter=delimiter,
        quoting=quoting,
        records_key=records_key,
        document_per=document_per,
    )
    sources = find_inputs(inputs, reading)
    old = [] if output is None else [p for name in MAIN_FILES if (p := Path(output, name)).exists()]
    if old and not overwrite:
        raise ConfigError(f"{old[0]} exists. Pass --overwrite, or name another folder.")

    keys, tally = _listed(json_keys), Tally()
    documents = islice(
        (d for each in sources for d in _documents(each, keys, bad, tally)), max_documents
    )
    texts = (text for document in documents for text in document if text.strip())
    if (first := next(texts, None)) is None:
        cause = f": {bad.count:,} records were bad" if bad.count else ""
        raise DataError(f"There is no text in the input{cause}. Check it, and --json-keys.")
    if output is not None:  # Before the training, which can take hours.
        with storage_errors(output):
            Path(output).mkdir(parents=True, exist_ok=True)
    tokenizer = how.run(chain([first], texts))

    tally.log()
    if bad.count:
        _log.warning("Bad records skipped: %s.", f"{bad.count:,}")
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


def _documents(
    source: Input, keys: list[str], bad: BadRecords, tally: Tally
) -> Iterator[list[str]]:
    """The texts of each record, under all keys."""
    _log.info("Reading %s", source.name)
    for block in source.blocks(keys, InputPosition()):
        tally.add(block.tally)
        records = block.decode()
        rows: list[tuple[int, str | list[str]]] = [*records.bad]
        rows += [(line, _texts(records, keys, row)) for row, line in enumerate(records.lines)]
        for line, found in sorted(rows, key=itemgetter(0)):  # Reading may stop at any record.
            if isinstance(found, str):
                bad.report([BadRecord(line, found)], source.name, block.members)
            else:
                yield found


def _texts(records: Records, keys: list[str], row: int) -> str | list[str]:
    """A row's texts, or why it is bad."""
    texts: list[str] = []
    for key in keys:
        value = records.columns[key][row]
        texts += value if isinstance(value, list) else [value]
        if not all(isinstance(text, str) for text in texts):
            return f"{key!r} is neither text nor a list of texts"
    return texts
