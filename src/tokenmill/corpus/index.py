"""Megatron's `.idx` file: where each sequence and each document lies in the `.bin`."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import Bytes, Ints, offsets_of
from tokenmill.core.errors import DataError
from tokenmill.core.native import NativeKernel

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, dtype code, sequences, documents + 1.
_LEGACY_MAGIC = b"TNTIDX\0\0"
_LEGACY_HEADER = struct.Struct("<8s6Q")  # Magic, version, code, width, sequences twice, as above.
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_FLOAT_CODES = (6, 7)
MAX_SEQUENCE_TOKENS = 2**31 - 1  # The file holds lengths as int32.
_search = NativeKernel("tokenmill.corpus.search", "search")


def dtype_for(vocab_size: int) -> np.dtype[Any]:
    """Megatron's choice of width, which turns at 65,500 and not at 65,536."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


@dataclass(frozen=True)
class PairIndex:
    """Views into an index file. Most are unaligned, so `np.searchsorted` would copy them."""

    dtype: np.dtype[Any]
    lengths: NDArray[np.signedinteger[Any]]  # Tokens in each sequence.
    starts: Ints  # Where each sequence starts, in `units_per_token` units.
    units_per_token: int
    boundaries: Ints  # Document d is sequences boundaries[d] to boundaries[d + 1] - 1.
    modes: NDArray[np.int8] | None  # One for each sequence, in multimodal corpora.
    num_tokens: int

    def sequence_offsets(self, sequences: Ints) -> Ints:
        """The first token of each of `sequences`; one past the last gives `num_tokens`."""
        count = len(self.lengths)
        if count == 0:
            return np.zeros_like(sequences)
        starts = self.starts[np.clip(sequences, 0, count - 1)] // self.units_per_token
        return np.where(sequences < count, starts, self.num_tokens)

    def documents_at(self, positions: Ints) -> Ints:
        """The document that holds each token."""
        found, count = np.zeros(positions.shape, np.int64), len(self.boundaries) - 1
        if isinstance(self.starts, np.ndarray) and len(self.starts):
            arrays = self.boundaries.view(np.uint8), self.starts.view(np.uint8)
            _search(*arrays, (positions * self.units_per_token).ravel(), found.ravel())
            return found
        for bit in reversed(range(count.bit_length())):  # A remote index fetches what is read.
            further = np.minimum(found + (1 << bit), count - 1)
            begun = self.sequence_offsets(self.boundaries[further]) <= positions
            found = np.where(begun, further, found)
        return found


def damaged(path: str, cause: str) -> DataError:
    return DataError(f"{path} is damaged: {cause}. Copy it again, or rebuild the corpus.")


def parse_index(content: Bytes, path: str) -> PairIndex:
    """Read the header and check all that takes constant time; `verify` checks the rest."""
    head = content[: _LEGACY_HEADER.size].tobytes()
    legacy = head.startswith(_LEGACY_MAGIC)
    if not legacy and not head.startswith(_MAGIC):
        raise DataError(f"{path} is not a Megatron index: it starts with {head[:9]!r}. Check it.")
    header = _LEGACY_HEADER if legacy else _HEADER
    if len(head) < header.size:
        raise damaged(path, f"it has {len(head)} bytes, and the header alone takes {header.size}")
    _, version, code, *_, sequences, boundaries = header.unpack_from(head)
    if version != 1:
        raise damaged(path, f"its version is {version}, and only 1 exists")
    if code in _FLOAT_CODES:
        raise DataError(f"{path} describes floats, not token ids. Name a tokenized corpus.")
    if code not in _DTYPES:
        raise damaged(path, f"its dtype code is {code}, and only 1 to 8 exist")
    dtype = np.dtype(_DTYPES[code])

    if legacy:
        layout = [("<i8", sequences + 1), ("<i8", sequences + 1), ("<i8", sequences)]
    else:
        layout = [("<i4", sequences), ("<i8", sequences)]
    layout.append(("<i8", boundaries))
    expected = header.size + sum(np.dtype(kind).itemsize * count for kind, count in layout)
    multimodal = not legacy and sequences > 0 and len(content) == expected + sequences
    if len(content) != expected and not multimodal:
        raise damaged(path, f"it has {len(content):,} bytes, and its header implies {expected:,}")
    arrays: list[NDArray[Any]] = []
    offset = header.size
    for kind, count in layout:
        size = np.dtype(kind).itemsize * count
        arrays.append(content[offset : offset + size].view(kind))
        offset += size
    lengths, starts = (arrays[2], arrays[1][:-1]) if legacy else arrays[:2]
    bounds = arrays[-1]
    if len(bounds) == 0 or bounds[0] != 0 or bounds[-1] != sequences:
        raise damaged(path, f"its documents do not cover its {sequences:,} sequences")
    units = 1 if legacy else dtype.itemsize
    if sequences and (starts[0] != 0 or starts[-1] < 0 or starts[-1] % units or lengths[-1] < 0):
        raise damaged(path, "its first or last sequence has an impossible place")
    return PairIndex(
        dtype=dtype,
        lengths=lengths,
        starts=starts,
        units_per_token=units,
        boundaries=bounds,
        modes=content[expected:].view(np.int8) if multimodal else None,
        num_tokens=int(starts[-1]) // units + int(lengths[-1]) if sequences else 0,
    )


def index_parts(
    dtype: np.dtype[Any],
    num_sequences: int,
    num_documents: int,
    lengths: Callable[[], Iterable[NDArray[Any]]],
    sequence_counts: Iterable[NDArray[Any]],
) -> Iterator[bytes]:
    """An index file, piece by piece, from pieces of sequence lengths and of documents' sizes."""
    code = next(code for code, kind in _DTYPES.items() if np.dtype(kind) == dtype)
    yield _HEADER.pack(_MAGIC, 1, code, num_sequences, num_documents + 1)
    for piece in lengths():
        yield piece.astype("<i4").tobytes()
    for sums in _running_sums(lengths()):
        yield (sums[:-1] * dtype.itemsize).astype("<i8").tobytes()
    yield bytes(8)
    for sums in _running_sums(sequence_counts):
        yield sums[1:].astype("<i8").tobytes()


def _running_sums(pieces: Iterable[NDArray[Any]]) -> Iterator[Ints]:
    total = 0
    for piece in pieces:
        sums = offsets_of(piece) + total
        total = int(sums[-1])
        yield sums
