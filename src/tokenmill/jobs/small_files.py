"""Joins the blocks of small files, since a block has a cost of its own in a job."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

from tokenmill.readers import records
from tokenmill.readers.inputs import FileInput
from tokenmill.readers.joining import PARTS_IN_BLOCK, decode_joined
from tokenmill.readers.records import Input, InputBlock, Wanted
from tokenmill.readers.tally import Tally

_SMALL_SHARE = 12  # A small file or block has less than a twelfth of a block's bytes.


class NumberedBlock(NamedTuple):
    input: int  # The one that the block stops in.
    block: InputBlock
    joined: range = range(0)  # All its inputs, if several. Its lines count them as members, from 0.


def _is_small(size: int) -> bool:
    return size * _SMALL_SHARE < records.BLOCK_BYTES


def small_runs(inputs: list[Input], first: int) -> Iterator[range]:
    """The inputs from `first` on: each alone, or small local files that make about a block."""
    size = 0
    for number in range(first, len(inputs)):
        source = inputs[number]
        small = isinstance(source, FileInput) and source.is_local and _is_small(source.size or 0)
        if number > first and (not small or size >= records.BLOCK_BYTES):
            yield range(first, number)
            first, size = number, 0
        size += max(source.size or 0, records.BLOCK_BYTES // PARTS_IN_BLOCK)
        if not small:
            size = records.BLOCK_BYTES
    if first < len(inputs):
        yield range(first, len(inputs))


def joined_blocks(
    blocks: Generator[NumberedBlock, None, None], wanted: Wanted
) -> Generator[NumberedBlock, None, None]:
    """An error comes after the blocks that were read before it."""
    held: list[NumberedBlock] = []
    size = lines = 0
    with closing(blocks):
        try:
            for each in blocks:
                block = each.block
                alone = bool(block.members) or not _is_small(block.num_bytes)
                full = records.fills_block(size + block.num_bytes, lines + block.stop.lines)
                if held and (alone or full or block.columnar != held[0].block.columnar):
                    yield _joined(held, wanted)
                    held, size, lines = [], 0, 0
                if alone:
                    yield each
                else:
                    held.append(each)
                    size, lines = size + block.num_bytes, lines + block.stop.lines
        except Exception:
            if held:
                yield _joined(held, wanted)
            raise
    if held:
        yield _joined(held, wanted)


def _joined(parts: list[NumberedBlock], wanted: Wanted) -> NumberedBlock:
    first, last = parts[0], parts[-1]
    if len(parts) == 1:
        return last
    tally = Tally()
    for part in parts:
        tally.add(part.block.tally)
    block = InputBlock(
        last.block.stop,
        last.block.bytes_read,
        sum(part.block.num_bytes for part in parts),
        partial(decode_joined, [(x.input - first.input, x.block) for x in parts], wanted),
        tally=tally,
    )
    return NumberedBlock(last.input, block, range(first.input, last.input + 1))
