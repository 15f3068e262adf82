"""Asks for the chunks of coming batches, while those of remote corpora are still being fetched."""

from __future__ import annotations

from collections.abc import Sequence

from tokenmill.corpus.chunk_cache import chunk_cache
from tokenmill.corpus.corpus import Corpus
from tokenmill.loader.plan import Draw, Plan

_STEPS = 4


class FetchAhead:
    def __init__(self, corpora: Sequence[Corpus]) -> None:
        self._remote = any(corpus.store.remote for corpus in corpora)
        self._downloads = -1
        self._asked = range(0)

    def __call__(self, plan: Plan, step: int, draw: Draw) -> None:
        """Before `draw`, that of `step`, is read. With a warm cache this costs nothing."""
        if not self._remote or self._downloads == chunk_cache().downloads:
            return
        self._downloads = chunk_cache().downloads
        asked, self._asked = self._asked, range(step, step + _STEPS + 1)
        for coming in self._asked:
            if coming not in asked:
                if (own := draw if coming == step else plan.draw(coming)) is None:
                    return
                for part in own.parts:
                    part.corpus.request(*part.pieces[:2])
