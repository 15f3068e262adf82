"""What a pass over inputs has read as which format, and what it has left out."""

from __future__ import annotations

import logging

import msgspec

from tokenmill.core.text import printable

_log = logging.getLogger(__name__)
_NAMES_KEPT = 8
_OF_RECORDS = ("jsonl", "json", "csv", "tsv", "parquet", "arrow", "tfrecord", "warc")


class Counted(msgspec.Struct):
    count: int = 0
    names: list[str] = []  # The first few.

    def add(self, count: int, names: list[str]) -> None:
        self.count += count
        self.names += names[: _NAMES_KEPT - len(self.names)]

    def listed(self) -> str:
        more = self.count - len(self.names)
        names = printable(", ".join(self.names)) + (f" and {more:,} more" if more else "")
        return f": {names}" if self.names else ""


class Tally(msgspec.Struct):
    formats: dict[str, Counted] = {}  # Files, by how they were read.
    left_out: dict[str, Counted] = {}  # Files, sheets and records, by a phrase for why.
    warnings: list[str] = []

    def read_as(self, kind: str, name: str) -> None:
        self.formats.setdefault(kind, Counted()).add(1, [name])

    def leave_out(self, cause: str, name: str | None) -> None:
        self.left_out.setdefault(cause, Counted()).add(1, [name] if name else [])

    def warn(self, warning: str) -> None:
        if warning not in self.warnings and len(self.warnings) < _NAMES_KEPT:
            self.warnings.append(warning)

    def add(self, other: Tally | None) -> None:
        if other is None:
            return
        for own, given in ((self.formats, other.formats), (self.left_out, other.left_out)):
            for key, counted in given.items():
                own.setdefault(key, Counted()).add(counted.count, counted.names)
        for warning in other.warnings:
            self.warn(warning)

    def copy(self) -> Tally:
        tally = Tally()
        tally.add(self)
        return tally

    def format_lines(self) -> list[str]:
        """Where formats are mixed, the files of all but the commonest are named."""
        lines = []
        most = max((each.count for each in self.formats.values()), default=0)
        clear_majority = sum(each.count == most for each in self.formats.values()) == 1
        for kind, files in sorted(self.formats.items(), key=lambda item: -item[1].count):
            named = "" if clear_majority and files.count == most else files.listed()
            lines.append(f"Read {files.count:,} file{'s' * (files.count != 1)} as {kind}{named}.")
        return lines

    def left_out_lines(self) -> list[str]:
        return [
            f"Left out {each.count:,} ({cause}){each.listed()}."
            for cause, each in self.left_out.items()
        ]

    def warning_lines(self) -> list[str]:
        lines = list(map(printable, self.warnings))
        kinds = {kind.split()[0] for kind in self.formats}
        if "text" in kinds and not kinds.isdisjoint(_OF_RECORDS):
            lines.append(
                "Plain text was read beside records. If it is not data, name the others with a "
                "glob, such as 'data/*.jsonl' or 'shard.tar::*.json'."
            )
        return lines

    def log(self) -> None:
        for line in self.format_lines():
            _log.info("%s", line)
        for line in (*self.left_out_lines(), *self.warning_lines()):
            _log.warning("%s", line)

    def lines(self) -> list[str]:
        return [*self.format_lines(), *self.left_out_lines(), *self.warning_lines()]
