"""`search`: the hits in a corpus or in all corpora of a run, each with its context and steps."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.corpus.corpus import Corpus
from tokenmill.loader.sought import Passages, sorted_steps
from tokenmill.retrieval.index import Hit, Index, Query
from tokenmill.runs.tracing import RunData


def search(
    corpus_or_run: Corpus | StrPath,
    query: Query,
    *,
    spans: bool = False,
    min_tokens: int = 8,
    limit: int | None = 10,
    step: int | None = None,
    folder: StrPath | None = None,
) -> dict[str, Any]:
    """What `tokenmill search --json` prints: the `count` of a text or of ids, and up to `limit`
    `hits`; with `spans`, those of each longest stretch that occurs.

    In a run, every corpus is searched. A hit then has its `split`, and the `steps` up to `step`
    whose rows held some of it. `folder` is as for `Index`.
    """
    if limit is not None:
        require_whole(0, limit=limit)
    run = RunData(corpus_or_run) if is_run(corpus_or_run) else None  # type: ignore[arg-type]
    if run is None and step is not None:
        raise ConfigError(f"{corpus_or_run} is not a run, so it has no steps. Leave out --step.")
    indexes = [Index(each, folder=folder) for each in (run.corpora if run else [corpus_or_run])]
    hits = _HitTable(run, step)
    result: dict[str, Any] = {"query": query if isinstance(query, str) else list(map(int, query))}
    if run:
        result["step"] = run.reached if step is None else step
    if not spans:
        counts = [index.count(query) for index in indexes]
        found = [(x, x.find(query, limit)) for x, n in zip(indexes, counts, strict=True) if n]
        result |= {"count": sum(counts), "hits": hits.rows(found, limit)}
    else:
        by_place: dict[tuple[int, int], list[Any]] = {}
        for index in indexes:
            for span in index.spans(query, min_tokens, limit):
                by_place.setdefault((span.start, -span.stop), []).append((index, span))
        result["spans"], reach = [], 0
        for (start, end), own in sorted(by_place.items()):
            if -end > reach:  # Another corpus may have a longer stretch around this one.
                reach, count = -end, sum(span.count for _, span in own)
                rows = hits.rows([(index, span.hits) for index, span in own], limit)
                result["spans"].append(
                    {"start": start, "stop": reach, "count": count, "hits": rows}
                )
    hits.add_steps()
    return result


def is_run(source: Corpus | StrPath) -> bool:
    if isinstance(source, Corpus):
        return False
    path = os.fspath(source).rstrip("/")
    names = ["mirror.json"] if remote.is_url(path) else ["config.json", "data.json"]
    return not remote.exists(f"{path}.idx") and any(remote.exists(f"{path}/{x}") for x in names)


class _HitTable:
    """Collects the hits of each corpus, since the steps of all are found in one go."""

    def __init__(self, run: RunData | None, step: int | None) -> None:
        self._run, self._step = run, step
        self._rows: dict[Index, list[dict[str, Any]]] = {}

    def rows(
        self, found: Sequence[tuple[Index, list[Hit]]], limit: int | None
    ) -> list[dict[str, Any]]:
        rows = []
        for index, hit in [(index, hit) for index, hits in found for hit in hits][:limit]:
            place = {name: getattr(hit, name) for name in ("document", "start", "stop")}
            context = dict(zip(("before", "text", "after"), index.context(hit), strict=True))
            rows.append(
                {"corpus": index.corpus.path, **place, "path": hit.path, "line": hit.line} | context
            )
            self._rows.setdefault(index, []).append(rows[-1])
        return rows

    def add_steps(self) -> None:
        for index, rows in self._rows.items() if self._run else ():
            add_steps(self._run, index.corpus, rows, self._step)  # type: ignore[arg-type]


def add_steps(run: RunData, corpus: Corpus, rows: list[dict[str, Any]], step: int | None) -> None:
    """Gives each row, which names tokens of one of the run's corpora, its `split` and `steps`."""
    columns = (np.array([row[name] for row in rows]) for name in ("document", "start", "stop"))
    passages = Passages(corpus, *columns).among(run.corpora)  # type: ignore[arg-type]
    which, steps = run.steps_holding(passages, step)
    order = np.argsort(which, kind="stable")
    by_row = np.split(steps[order], np.searchsorted(which[order], np.arange(1, len(rows))))
    for row, split, own in zip(rows, run.splits_of(passages), by_row, strict=True):
        row |= {"split": split, "steps": sorted_steps(own)}
