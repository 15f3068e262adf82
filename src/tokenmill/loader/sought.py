"""Parts of documents whose steps are asked for, and where a loader's sources have them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.core import remote
from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, require_whole
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.selection import places_among
from tokenmill.order.inverse import Holders
from tokenmill.order.windows import Ranges

_LAST_STEP = 10**12


@dataclass(frozen=True)
class Passages:
    """Passage n is tokens `starts[n]` to `stops[n]` of a document, as the store numbers it."""

    corpus: Corpus
    documents: Ints
    starts: Ints
    stops: Ints
    by_path: bool = False  # Whether a copy of the corpus under another name is another corpus.

    @classmethod
    def of_document(cls, corpus: Corpus, document: int) -> Passages:
        require_whole(0, document=document)
        if document >= len(corpus):
            raise ConfigError(
                f"document is {document:,}, and {corpus.name} has {len(corpus):,}. Give a number "
                "below that."
            )
        length = np.diff(corpus.token_offsets(np.arange(2) + document))
        return cls(corpus, np.array([corpus.documents[document]]), 0 * length, length)

    def among(self, corpora: Iterable[Corpus]) -> Passages:
        """If the corpus itself is one of `corpora`, its copies among them do not stand for it."""
        return replace(self, by_path=any(map(replace(self, by_path=True).lie_in, corpora)))

    def lie_in(self, other: Corpus) -> bool:
        """Whether `other` is the corpus, or is cut from the same."""
        ours, theirs = self.corpus.store, other.store
        if ours is theirs:
            return True
        elsewhere = self.by_path and remote.absolute(ours.path) != remote.absolute(theirs.path)
        return not elsewhere and ours.fingerprint == theirs.fingerprint

    def holders(self, view: Corpus, find: Callable[[Ranges], Holders]) -> Holders:
        """What `find` says of the passages that `view` has, as ranges of its stream."""
        if not self.lie_in(view):
            return Holders.joined([])
        which, documents = places_among(view.documents, self.documents)
        filled = self.starts[which] < self.stops[which]
        which, offsets = which[filled], view.token_offsets(documents[filled])
        if not len(which):
            return Holders.joined([])
        found = find((offsets + self.starts[which], offsets + self.stops[which]))
        return Holders(which[found.ranges], found.numbers)


def checked_step(name: str, step: int) -> int:
    require_whole(0, **{name: step})
    if step > _LAST_STEP:
        raise ConfigError(
            f"{name} is {step:,}, later than any run goes. Give {_LAST_STEP:,} at most."
        )
    return int(step)


def sorted_steps(steps: Ints) -> list[int]:
    steps = np.sort(steps, kind="stable")  # Quick where most are in order already.
    return list(steps[np.diff(steps, prepend=0) > 0].tolist())
