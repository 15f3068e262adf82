"""One block from those of several small files. A file's number is part of its line numbers."""

from __future__ import annotations

import dataclasses

from tokenmill.readers.records import LINE_BITS, BadRecord, InputBlock, Records, TextRecords, Wanted

PARTS_IN_BLOCK = 2048
Part = tuple[int, InputBlock]  # A file's number, and one of its blocks.


def decode_joined(parts: list[Part], wanted: Wanted) -> Records:
    joined = Records([], {key: [] for key in wanted.names})
    for number, block in parts:
        part, base = block.decode(), number << LINE_BITS
        for key in [key for key in part.columns if key not in joined.columns]:
            joined.columns[key] = [None] * len(joined.lines)
        for key, values in joined.columns.items():
            values += part.columns.get(key) or [None] * len(part.lines)
        joined.columnar |= part.columnar
        joined.lines += [base + line for line in part.lines]
        joined.bad += [BadRecord(base + line, cause) for line, cause in part.bad]
    return joined


def texts_of_joined(parts: list[Part], keys: tuple[str, ...]) -> TextRecords | None:
    """Only for a block of one large file."""
    if len(parts) != 1 or not (found := parts[0][1].decode_texts(keys)):
        return None
    base = parts[0][0] << LINE_BITS
    bad = [BadRecord(base + line, cause) for line, cause in found.bad]
    return dataclasses.replace(found, lines=found.lines + base, bad=bad)
