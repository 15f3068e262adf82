"""A tokenizer's spellings, arranged to list every way in which a text could have been cut."""

from __future__ import annotations

import logging
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from tokenmill.core.arrays import Bytes, Ints, Tokens, offsets_of, ranges_of
from tokenmill.core.text import excerpt
from tokenmill.retrieval.layout import INNER_END, WHOLE_END, Lattice
from tokenmill.tokenizers.base import Tokenizer

_log = logging.getLogger(__name__)
_RESYNC_CHARS = 200
_FEW_HEADS = 8


class TokenLexicon:
    def __init__(self, tokenizer: Tokenizer, spellings: list[bytes]) -> None:
        self._tokenizer, self.spellings = tokenizer, spellings
        self._sizes = np.array([*map(len, spellings), 0], np.int64)  # The last: any other id.
        self._longest = int(self._sizes.max())
        self._joined, self._offsets = b"".join(spellings), offsets_of(self._sizes)
        self._ids = sorted(range(len(spellings)), key=spellings.__getitem__)
        self._id_array = np.array(self._ids, np.int64)
        self._forwards = [spellings[number] for number in self._ids]
        # The name of a special token is not text, so no part of it is found alone.
        self._special = np.zeros(len(spellings), bool)
        self._special[special := special_tokens(tokenizer, spellings)] = True
        self._special_ids = {spellings[number]: number for number in special}
        backwards = [b"" if no else x[::-1] for x, no in zip(spellings, self._special, strict=True)]
        self._by_ending = sorted(range(len(spellings)), key=backwards.__getitem__)
        self._backwards = [backwards[number] for number in self._by_ending]
        self._ending_ranks = np.append(np.argsort(self._by_ending), -1)
        self.unknown_id = tokenizer.special_ids.get("unk")
        if self.unknown_id in tokenizer.control_ids:  # No ordinary text gives it.
            self.unknown_id = None

    def sizes_of(self, ids: Tokens) -> Ints:
        return self._sizes[np.clip(ids.astype(np.int64), -1, len(self.spellings))]

    def spell(self, ids: Tokens | Sequence[int]) -> tuple[Bytes, Ints]:
        """The tokens' bytes, and where each begins among them."""
        known = np.clip(np.asarray(ids, np.int64), -1, len(self.spellings))
        sizes = self._sizes[known]
        places = ranges_of(self._offsets[known], sizes)
        return np.frombuffer(self._joined, np.uint8)[places], offsets_of(sizes)

    def normalized(self, text: str) -> bytes:
        """`text` as the corpus would spell it: in lower case, say, if the tokenizer does that."""
        ids, given = self._tokenizer.encode(text), text.encode()
        if self.unknown_id in ids:
            _log.warning(
                "The tokenizer has no token for a part of %s. Where the source had that part, the "
                "corpus has the unknown token, and it is not found.",
                excerpt(text),
            )
            return given
        spelled = b"".join(map(self.spellings.__getitem__, ids))
        if spelled == given or spelled == b" " + given:
            return given
        if not spelled.strip():
            return spelled
        # A space that the tokenizer adds at an edge would hide the text inside words.
        before, after = (b" " * edge.isspace() for edge in (text[0], text[-1]))
        inner = spelled.strip(b" ")
        return before * (not inner[:1].isspace()) + inner + after * (not inner[-1:].isspace())

    def lattice(self, text: bytes) -> Lattice:
        size, forwards = len(text), self._forwards
        heads, firsts = np.zeros((min(size, self._longest + 1), 2), np.int64), []
        for node in range(1, len(heads)):
            if text[:node] in self._special_ids:
                firsts.append((self._special_ids[text[:node]], node, 0))
            ranks = _starting_with(self._backwards, text[:node][::-1])
            if len(ranks) > _FEW_HEADS:
                heads[node] = ranks.start, ranks.stop
            else:  # Following each is quicker than looking behind all that could come next.
                ids = self._by_ending[ranks.start : ranks.stop]
                firsts += [(n, node, len(self.spellings[n]) - node) for n in ids]
        rows = [np.concatenate([self._holding(text), _as_edges(firsts)])]
        counts, inner = [len(rows[0])], list[tuple[int, int, int]]()
        for node in range(1, size):
            own, at = [], 0
            for stop in range(node + 1, size):
                at = bisect_left(forwards, part := text[node:stop], at)
                while at < len(forwards) and forwards[at] == part:
                    own.append((self._ids[at], stop, 0))
                    at += 1
                if at == len(forwards) or not forwards[at].startswith(part):
                    break
            else:
                if tails := _starting_with(forwards, text[node:]):
                    rows += [_as_edges(inner), self._with_tails(own, tails, size - node)]
                    counts.append(len(rows[-1]))
                    inner = []
                    continue
            inner += sorted(own)
            counts.append(len(own))
        edges = np.concatenate([*rows, _as_edges(inner)])
        return Lattice(offsets_of(np.array(counts)), edges, heads, self._ending_ranks)

    def _holding(self, text: bytes) -> Ints:
        """An edge for each place where a token holds all of `text`."""
        places = np.fromiter(_places(self._joined, text) if len(text) <= self._longest else (), int)
        ids = np.searchsorted(self._offsets, places, side="right") - 1
        spare = self._offsets[ids + 1] - places - len(text)
        fits = np.where(self._special[ids], self._sizes[ids] == len(text), True) & (spare >= 0)
        ends = np.where(spare == 0, WHOLE_END, INNER_END)
        return np.stack([ids, ends, places - self._offsets[ids]], axis=1)[fits]

    def _with_tails(self, own: list[tuple[int, int, int]], tails: range, rest: int) -> Ints:
        ids = self._id_array[tails.start : tails.stop]
        ids = ids[~self._special[ids] | (self._sizes[ids] == rest)]
        ends = np.where(self._sizes[ids] == rest, WHOLE_END, INNER_END)
        edges = np.concatenate([_as_edges(own), np.stack([ids, ends, 0 * ids], axis=1)])
        return edges[np.argsort(edges[:, 0])]

    def characters(self, text: str, ids: Sequence[int]) -> tuple[list[int], list[int]]:
        """For each of the text's tokens, and its end: the character at which a stretch that begins
        there starts, and the one at which a stretch that ends there stops.
        """
        spelled, offsets = self.spell(ids)
        given = text.encode()
        if spelled.tobytes() in (given, b" " + given):
            places = np.maximum(offsets - (len(spelled) - len(given)), 0)
            opens = np.append(np.frombuffer(given, np.uint8) & 0xC0 != 0x80, True)
            begun = offsets_of(opens)[places]
            return begun.tolist(), (begun - ~opens[places]).tolist()
        # The tokenizer has changed the text, so each token is looked for after the last.
        folded = list(map(_folded, text))
        firsts, joined = [0, *accumulate(map(len, folded))], "".join(folded)
        starts, stops, at = list[int](), [0], 0
        for number in ids:
            word = _folded(self.spellings[number].decode(errors="ignore")).strip()
            found = joined.find(word, at, at + len(word) + _RESYNC_CHARS)
            starts.append(bisect_right(firsts, found) - 1 if word and found >= 0 else len(text))
            at = found + len(word) if found >= 0 else at
            stops.append(bisect_right(firsts, at) - 1)
        # A token without text of its own starts where the next one does.
        return list(accumulate([len(text), *starts[::-1]], min))[::-1], stops


def special_tokens(tokenizer: Tokenizer, spellings: list[bytes]) -> list[int]:
    """An ordinary token, such as a newline, may have a role too."""
    named = (n for n in tokenizer.special_ids.values() if spellings[n].strip()[:1] in (b"<", b"["))
    return sorted({*tokenizer.control_ids, *named})


def _folded(text: str) -> str:
    parts = unicodedata.normalize("NFKD", text)
    return "".join(char for char in parts if not unicodedata.combining(char)).casefold()


def _as_edges(rows: list[tuple[int, int, int]]) -> Ints:
    return np.array(rows, np.int64).reshape(-1, 3)


def _starting_with(ordered: list[bytes], start: bytes) -> range:
    first = bisect_left(ordered, start)
    return range(first, bisect_right(ordered, start, first, key=lambda each: each[: len(start)]))


def _places(text: bytes, part: bytes) -> Iterator[int]:
    at = -1
    while (at := text.find(part, at + 1)) >= 0:
        yield at
