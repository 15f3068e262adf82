"""The options of `curate`. A field here is an argument in Python and a flag of the command.

`tokenmill --help` imports this module, so it imports nothing heavy.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenmill.core.options import Filter, option
from tokenmill.readers.options import ReadOptions


class ScanProgress(NamedTuple):
    """How far the reading has come, what an interrupted one did included."""

    bytes_read: int
    total_bytes: int | None  # None if an input is a stream.
    documents: int


@dataclass(frozen=True, kw_only=True)
class CurateOptions(ReadOptions):
    json_keys: str | Sequence[str] = option(
        "text", "the key or column of the text (default: text)", metavar="KEY"
    )
    rules: str | Sequence[str] | None = option(
        None,
        "gopher-repetition, gopher-quality, c4, fineweb-quality, english, or fineweb for the "
        "first four (default: none)",
        nargs="+",
        metavar="NAME",
    )
    where: str | Sequence[str] | None = option(
        None,
        "keep the records that meet each of these, such as 'score >= 3'",
        action="append",
        metavar="'KEY OP VALUE'",
    )
    filter: str | Filter | Sequence[str | Filter] | None = option(  # noqa: RUF009
        None,
        "keep what each accepts: MODULE:FUNCTION or FILE.py:FUNCTION",
        action="append",
        metavar="NAME",
    )
    against: Any = option(  # noqa: RUF009
        None, "drop documents that hold an item of these benchmarks", nargs="+", metavar="FILE"
    )
    against_keys: str | Sequence[str] | None = option(
        None, "the items' keys (default: all that hold text)", nargs="+", metavar="KEY"
    )
    dedup: str = option(
        "near", "which duplicates go (default: near)", choices=["near", "exact", "none"]
    )
    seen: Any = option(  # noqa: RUF009
        None, "also drop copies of what these curations kept", nargs="+", metavar="DIR"
    )
    settings: Mapping[str, Any] | Sequence[str] | None = option(
        None,
        "change a threshold, such as near.similarity=0.8",
        flag="--set",
        action="append",
        metavar="KEY=VALUE",
    )
    write: Any = option(  # noqa: RUF009
        None, "also save the kept records, as .jsonl, .jsonl.gz or .jsonl.zst", metavar="FILE"
    )
    on_bad_record: str = option(
        "fail", "stop (the default), or skip and count", choices=["fail", "skip"]
    )
    workers: int | None = option(
        None, "threads (default: enough for every core)", type=int, metavar="N"
    )
    ray_address: str | None = option(
        None, "read on Ray: HOST:PORT, auto, or local", metavar="ADDRESS"
    )
    overwrite: bool = option(False, "read the text again, and replace a curation of other inputs")
    progress: Callable[[ScanProgress], None] | None = None
