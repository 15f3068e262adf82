"""Inputs as a curation leaves them: without the dropped records, and with C4's cleaning."""

from __future__ import annotations

import dataclasses
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import compress
from typing import IO, Any

import msgspec
import numpy as np

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.options import flag
from tokenmill.core.utf8 import Utf8Texts
from tokenmill.curation.criteria import quality_of
from tokenmill.curation.curation import Curation
from tokenmill.curation.rules.quality import Quality
from tokenmill.curation.scanning import digests_of, text_of
from tokenmill.curation.store import VERDICT, RowFile
from tokenmill.jobs.journal import StampedInput
from tokenmill.readers.inputs import FileInput
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.records import (
    Input,
    InputBlock,
    InputPosition,
    Records,
    TextRecords,
    place_of,
)
from tokenmill.readers.tally import Tally

_INDEX_STEP = 1024
_BAD_RECORD = 1  # The number of its reason.


def curated_reading(curation: Curation, given: ReadOptions) -> dict[str, Any]:
    """How the curation read its inputs. Read otherwise, a line would be another record."""
    used, reading = curation._manifest.scan.call.options, {}
    for name in (field.name for field in dataclasses.fields(ReadOptions)):
        reading[name] = used.get(name)
        if getattr(given, name) not in (None, reading[name]):
            raise ConfigError(
                f"{flag(name)} is {getattr(given, name)}, but the curation {curation.path} was "
                f"made with {reading[name] or 'none'}. Leave it out, or curate again with it."
            )
    return reading


def curated_inputs(curation: Curation, sources: list[Input], tally: Tally) -> list[Input]:
    """`sources` may be some of the curation's inputs, in any order."""
    manifest, options = curation._manifest, curation._manifest.scan.call.options
    numbers: dict[StampedInput, deque[int]] = {}  # An input may be given twice.
    for number, each in enumerate(manifest.scan.call.inputs):
        numbers.setdefault(each, deque()).append(number)
    chunks = curation._verdicts.chunks()
    lines = np.concatenate(
        [rows["line"][-start % _INDEX_STEP :: _INDEX_STEP].copy() for start, rows in chunks]
    )
    file = RowFile(f"{curation.path}/{manifest.verdicts}", VERDICT)  # Where workers see it too.
    cleaning = msgspec.json.encode(manifest.settings) if "c4" in options["rules"] else None
    shared, key, result = set(manifest.shared_lines), options["json_keys"], list[Input]()
    for source in sources:
        if source.path.startswith(f"{curation.path}/"):
            continue
        if not (unused := numbers.get(StampedInput(source.path, source.stamp()))):
            raise _unknown(
                curation,
                source,
                unused is None and any(each.path == source.path for each in numbers),
            )
        number = unused.popleft()
        start, stop = manifest.input_rows[number : number + 2]
        first = math.ceil(start / _INDEX_STEP)
        index = lines[first : math.ceil(stop / _INDEX_STEP)]
        verdicts = InputVerdicts(
            source.name, curation.path, file, start, stop, first, index, key, cleaning
        )
        if isinstance(source, FileInput):
            result.append(CuratedFile(source, verdicts, number in shared))
        else:
            result.append(CuratedData(source, verdicts))
    absent = [each.path for each, unused in numbers.items() if unused]
    if gone := [path for path in absent if path.startswith("/") and not os.path.exists(path)]:
        raise DataError(
            f"{gone[0]}, an input of the curation {curation.path}, is gone. Restore it, or curate "
            "again with --overwrite."
        )
    if absent:
        tally.warn(
            f"{len(absent):,} of the curation's inputs, such as {absent[0]}, are not in this "
            "build. Where one of them has the copy that stays, no copy is in the corpus."
        )
    return result


def _unknown(curation: Curation, source: Input, changed: bool) -> DataError:
    if changed:
        return DataError(
            f"{source.name} has changed since the curation {curation.path} was made, so its "
            "verdicts no longer hold. Curate again, with --overwrite."
        )
    return DataError(
        f"{source.name} is no input of the curation {curation.path}, whose first is "
        f"{curation._manifest.scan.call.inputs[0].path}. Leave it out, or curate again with it."
    )


@cache
def _cleaner(settings: bytes) -> Quality:
    return quality_of(["c4"], msgspec.json.decode(settings))


@dataclasses.dataclass(frozen=True)
class InputVerdicts:
    """Those of one input. Each text is held to its hash, whatever the input's stamp says."""

    name: str
    curation: str
    file: RowFile
    start: int
    stop: int
    first_indexed: int
    index: Any  # The line of every `_INDEX_STEP`th row of the file, from that one on.
    key: str
    cleaning: bytes | None  # The settings, if texts are cleaned.

    def rows(self, first: int, last: int) -> Any:
        """Those from line `first` to line `last`, and some around them."""
        below = self.first_indexed + int(np.searchsorted(self.index, first)) - 1
        above = self.first_indexed + int(np.searchsorted(self.index, last, "right"))
        start, stop = max(below * _INDEX_STEP, self.start), min(above * _INDEX_STEP, self.stop)
        return self.file.rows(start, max(start, stop))

    def changed(self, block: InputBlock, line: int) -> DataError:
        return DataError(
            f"{place_of(self.name, line, block.members)} is not the record that the curation "
            f"{self.curation} judged. Curate again, with --overwrite."
        )

    def kept(self, block: InputBlock, lines: Any, texts: Utf8Texts | None = None) -> Any:
        if not len(lines := np.asarray(lines, np.int64)):
            return np.zeros(0, bool)
        rows = self.rows(lines.min(), lines.max())
        if not len(rows):
            raise self.changed(block, int(lines[0]))
        rows = rows.take(np.searchsorted(rows["line"], lines), mode="clip")
        differs = rows["line"] != lines
        if texts is not None:
            differs |= (rows["check"] != digests_of(texts)[:, 0]) & (rows["reason"] != _BAD_RECORD)
        if differs.any():
            raise self.changed(block, int(lines[differs.argmax()]))
        return rows["reason"] == 0

    def texts_of(self, records: Records) -> Utf8Texts | None:
        """A value that is no text stands as an empty one, as it did for the curation."""
        if self.key not in records.columns:
            return None
        texts = []
        for value in records.columns[self.key]:
            try:
                texts.append(text_of(value, self.key))
            except DataError:
                texts.append("")
        return Utf8Texts.of(texts)

    def each(self, blocks: Iterator[InputBlock], *, to_the_end: bool) -> Iterator[InputBlock]:
        """A stream has no stamp, so `to_the_end` checks that it does not stop early."""
        lines = 0
        for block in blocks:
            decode, texts = partial(self._decode, block), partial(self._decode_texts, block)
            # A paragraph may start on a last line that has no end, and so is not counted.
            lines = block.stop.lines + (not block.line_format and not self.name.startswith("<py"))
            yield dataclasses.replace(block, decode=decode, decode_texts=texts)
        last: Any = self.file.rows(max(self.stop - 1, self.start), self.stop) if to_the_end else ()
        if len(last) and lines < last["line"][0]:
            raise DataError(
                f"{self.name} ends after line {lines:,}, and the curation {self.curation} judged "
                "more. Give the same records again: an iterator can be read only once."
            )

    def _decode(self, block: InputBlock) -> Records:
        records = block.decode()
        texts = self.texts_of(records)
        matter = self.kept(block, [bad.line for bad in records.bad])
        return self.left(records, texts, self.kept(block, records.lines, texts), matter)

    def left(self, records: Records, texts: Utf8Texts | None, kept: Any, bad_kept: Any) -> Records:
        """A record that the curation dropped is no longer bad."""
        columns = {key: list(compress(values, kept)) for key, values in records.columns.items()}
        if self.cleaning and texts is not None:
            pairs = zip(
                columns[self.key], _cleaner(self.cleaning).clean(texts.take(kept)), strict=True
            )
            columns[self.key] = [
                new.split("\n") if isinstance(old, list) else new for old, new in pairs
            ]
        lines, bad = list(compress(records.lines, kept)), list(compress(records.bad, bad_kept))
        return Records(lines, columns, bad, records.columnar)

    def _decode_texts(self, block: InputBlock, keys: tuple[str, ...]) -> TextRecords | None:
        found = block.decode_texts(keys)
        if found is None or found.bad or self.key in found.columns:
            return None
        kept = self.kept(block, found.lines, found.texts.get(self.key))
        texts = {key: each.take(kept) for key, each in found.texts.items()}
        if self.cleaning and self.key in texts:
            texts[self.key] = _cleaner(self.cleaning).clean(texts[self.key])
        columns = {key: list(compress(values, kept)) for key, values in found.columns.items()}
        return TextRecords(found.lines[kept], texts, columns, [])

    def in_turn(self, blocks: Iterator[InputBlock]) -> Iterator[InputBlock]:
        """For all blocks of an input whose lines hold several records, which go by their hashes."""
        current, waiting, had_bad = -1, dict[int, deque[bool]](), False
        for block in blocks:
            records = block.decode()
            if (texts := self.texts_of(records)) is None:
                raise ConfigError(
                    f"A line of {self.name} holds several records, which the curation tells apart "
                    f"by the key {self.key!r}. Add it to --json-keys."
                )
            kept = []
            for line, check in zip(records.lines, digests_of(texts)[:, 0].tolist(), strict=True):
                if line != current:
                    rows = self.rows(line, line)
                    rows, current, waiting = rows[rows["line"] == line], line, {}
                    had_bad = bool((rows["reason"] == _BAD_RECORD).any())
                    for known, reason in rows[["check", "reason"]].tolist():
                        waiting.setdefault(known, deque()).append(reason == 0)
                if not waiting.get(check) and not had_bad:
                    raise self.changed(block, line)
                kept.append(waiting[check].popleft() if waiting.get(check) else False)
            matter = [not self._has_bad(bad.line) for bad in records.bad]
            left = self.left(records, texts, np.array(kept, bool), matter)
            yield dataclasses.replace(block, decode=partial(_given, left), decode_texts=_no_texts)

    def _has_bad(self, line: int) -> bool:
        rows = self.rows(line, line)
        return bool(((rows["line"] == line) & (rows["reason"] == _BAD_RECORD)).any())


def _given(records: Records) -> Records:
    return records


def _no_texts(keys: tuple[str, ...]) -> None:
    return None


class CuratedFile(FileInput):
    def __init__(self, source: FileInput, verdicts: InputVerdicts, shares_lines: bool) -> None:
        vars(self).update(vars(source))
        self._verdicts, self._shares_lines = verdicts, shares_lines

    def read_checked(
        self, read: Callable[[IO[bytes]], Iterator[InputBlock]]
    ) -> Iterator[InputBlock]:
        blocks = super().read_checked(read)
        if self._shares_lines:
            return self._verdicts.in_turn(blocks)
        return self._verdicts.each(blocks, to_the_end=self.size is None)

    def blocks(
        self,
        keys: Sequence[str] | None,
        start: InputPosition,
        optional: Sequence[str] = (),
        last_row: int | None = None,
    ) -> Iterator[InputBlock]:
        if not self._shares_lines or start == InputPosition():
            return super().blocks(keys, start, optional, last_row)
        # Which record of its line comes next shows only from the file's start.
        everything = super().blocks(keys, InputPosition(), optional, last_row)
        return (block for block in everything if block.stop[::-1] > start[::-1])


class CuratedData:
    def __init__(self, source: Input, verdicts: InputVerdicts) -> None:
        self.name, self.path, self.size = source.name, source.path, source.size
        self.stamp, self._source, self._verdicts = source.stamp, source, verdicts

    def blocks(
        self, keys: Sequence[str] | None, start: InputPosition, optional: Sequence[str] = ()
    ) -> Iterator[InputBlock]:
        blocks = self._source.blocks(keys, start, optional)
        return self._verdicts.each(blocks, to_the_end=self.stamp() is None)
