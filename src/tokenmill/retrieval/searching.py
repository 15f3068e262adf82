"""`search`: the hits in a corpus or in all corpora of a run, each with its context and steps."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.corpus.corpus import Corpus
from tokenmill.loader.sought import Passages, sorted_steps
from tokenmill.retrieval.index import Index, Query, checked_query
from tokenmill.runs.tracing import RunData

_FIELDS = ("document", "start", "stop", "path", "line")
_CANDIDATES = 200  # Of so many hits in each corpus, those that the run has trained on come first.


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
    given = run.corpora if run else [corpus_or_run]
    corpora = [each if isinstance(each, Corpus) else Corpus(each) for each in given]
    for corpus in corpora:  # Before any index is built.
        query = checked_query(query, corpus)
    result: dict[str, Any] = {"query": query} | ({"step": run.last_step(step)} if run else {})
    indexes = [Index(corpus, folder=folder) for corpus in corpora]
    if not spans:
        return result | search_indexes(indexes, run, query, limit, step)
    groups = _longest_spans(indexes, query, min_tokens, _sought(run, limit))
    _describe_hits(groups, run, step, limit)
    return result | {"min_tokens": min_tokens, "spans": groups}


def search_indexes(
    indexes: list[Index], run: RunData | None, query: Query, limit: int | None, step: int | None
) -> dict[str, Any]:
    found: dict[str, Any] = {"count": sum(index.count(query) for index in indexes)}
    found["hits"] = [(x, hit) for x in indexes for hit in x.find(query, _sought(run, limit))]
    _describe_hits([found], run, step, limit)
    return found


def _sought(run: RunData | None, limit: int | None) -> int | None:
    return max(limit, _CANDIDATES) if run and limit else limit


def _longest_spans(
    indexes: list[Index], query: Query, min_tokens: int, limit: int | None
) -> list[dict[str, Any]]:
    found: dict[tuple[int, int], dict[str, Any]] = {}
    for index in indexes:
        for span in index.spans(query, min_tokens, limit):
            empty = {"start": span.start, "stop": span.stop, "count": 0, "hits": []}
            group = found.setdefault((span.start, span.stop), empty)
            group["count"] += span.count
            group["hits"] += [(index, hit) for hit in span.hits]
    longest: list[dict[str, Any]] = []  # Another corpus may have a longer stretch around one.
    for group in sorted(found.values(), key=lambda group: (group["start"], -group["stop"])):
        if not longest or group["stop"] > longest[-1]["stop"]:
            longest.append(group)
    return longest


def _describe_hits(
    groups: list[dict[str, Any]], run: RunData | None, step: int | None, limit: int | None
) -> None:
    """Makes rows of each group's hits. The steps of all in a corpus are found in one go."""
    rows: dict[Index, list[dict[str, Any]]] = {}
    for group in groups:
        for number, (index, hit) in enumerate(group["hits"]):
            row = {"corpus": index.corpus.path, **{x: getattr(hit, x) for x in _FIELDS}}
            rows.setdefault(index, []).append(row)
            group["hits"][number] = index, hit, row
    if run:
        for index, own in rows.items():
            add_steps(run, index.corpus, own, step)
    for group in groups:
        shown = sorted(group["hits"], key=lambda each: not each[2].get("steps"))[:limit]
        group["hits"] = [
            row | dict(zip(("before", "text", "after"), index.context(hit), strict=True))
            for index, hit, row in shown
        ]


def is_run(source: Corpus | StrPath) -> bool:
    if isinstance(source, Corpus):
        return False
    path = os.fspath(source).rstrip("/")
    names = ["mirror.json"] if remote.is_url(path) else ["config.json", "data.json"]
    return not remote.exists(f"{path}.idx") and any(remote.exists(f"{path}/{x}") for x in names)


def add_steps(run: RunData, corpus: Corpus, rows: list[dict[str, Any]], step: int | None) -> None:
    """Gives each row, which names tokens of one of the run's corpora, its `split` and `steps`."""
    columns = (np.array([row[name] for row in rows]) for name in ("document", "start", "stop"))
    passages = Passages(corpus, *columns).among(run.corpora)  # type: ignore[arg-type]
    which, steps = run.steps_holding(passages, step)
    order = np.argsort(which, kind="stable")
    by_row = np.split(steps[order], np.searchsorted(which[order], np.arange(1, len(rows))))
    for row, split, own in zip(rows, run.splits_of(passages), by_row, strict=True):
        row |= {"split": split, "steps": sorted_steps(own)}
