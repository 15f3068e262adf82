"""From a scan's measures to verdicts. No text is read, and memory does not grow with the input."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.core.arrays import Ints, offsets_of
from tokenmill.corpus.summed import sync_files
from tokenmill.curation import duplicates
from tokenmill.curation.contamination import Benchmarks, CommonGrams
from tokenmill.curation.criteria import ENGLISH, Criteria, quality_of
from tokenmill.curation.curation import Curation
from tokenmill.curation.duplicates import Candidates, Confirmer, Spill, gather
from tokenmill.curation.store import (
    BAD,
    DOCUMENT,
    SIGNATURE,
    VERDICT,
    CurationManifest,
    CurationStore,
    DuplicateCluster,
    FoundItem,
    FunnelRow,
    RowFile,
    Scan,
    name_of,
    origin_of,
)

_CLUSTERS_SHOWN = 5
_ITEM_CHARS = 400
_HITS_AT_ONCE = 1 << 19
_FOREIGN_SHARE = 0.1
# What the steps have found of a record. `exact` is the first of its copies, or -1.
_STATE = np.dtype([("reason", "<u4"), ("item", "<i4"), ("exact", "<i8")])


class Decision:
    def __init__(
        self,
        store: CurationStore,
        scan: Scan,
        criteria: Criteria,
        benchmarks: Benchmarks | None,
        seen: list[Curation],
        work: Path,
    ) -> None:
        self._store, self._scan, self._criteria = store, scan, criteria
        self._benchmarks, self._seen, self._work = benchmarks, seen, work
        self._documents, self._places = store.rows(scan, "documents"), store.places(scan)
        self._funnel = _empty_funnel(criteria, benchmarks is not None)
        self._numbers = {row.reason: number for number, row in enumerate(self._funnel)}
        self._near = criteria.dedup == "near"
        self._warnings: list[str] = []
        self._holders = np.zeros(len(benchmarks.items) if benchmarks else 0, np.int64)
        self._earlier, self._earlier_signatures = (
            self._file("earlier", DOCUMENT),
            self._file("earlier-signatures", SIGNATURE),
        )
        self._earlier_places: list[str] = []

    def _file(self, name: str, dtype: Any) -> RowFile:
        (self._work / name).touch()
        return RowFile(str(self._work / name), np.dtype(dtype))

    def run(self, decided_by: dict[str, Any]) -> CurationManifest:
        self._copy_earlier()
        states = self._judged()
        if self._criteria.dedup != "none":
            states = self._with_exact_twins(states)
        copies = Spill(self._work, "copies", np.dtype((np.int64, 2)))
        verdicts, cleaned_bytes = self._file("verdicts", VERDICT), 0
        inputs = np.array([place.input for place in self._places])
        counts, shared = np.zeros(len(self._scan.call.inputs), np.int64), set[int]()
        before = self._documents.rows(0, 0)
        for rows, out in self._verdicts(states, copies):
            _append(verdicts, out)
            self._count(out["reason"], rows["size"])
            cleaned_bytes += int(rows["cleaned_size"][out["reason"] == 0].sum(dtype=np.int64))
            counts += np.bincount(inputs[rows["place"]], minlength=len(counts))
            both, before = np.concatenate([before, rows]), rows[-1:]
            again = (np.diff(both["line"]) == 0) & (np.diff(both["place"]) == 0)
            shared.update(np.unique(inputs[both["place"][1:][again]]).tolist())
        sync_files([Path(verdicts.path)])
        name = name_of(Path(verdicts.path), "verdicts")
        os.replace(verdicts.path, self._store.folder / name)
        self._store.trusted.add(name)
        return CurationManifest(
            scan=self._scan,
            settings=self._criteria.settings,
            decided_by=decided_by,
            verdicts=name,
            funnel=self._funnel,
            cleaned_bytes=cleaned_bytes,
            input_rows=offsets_of(counts).tolist(),
            shared_lines=sorted(shared),
            earlier_places=self._earlier_places,
            clusters=self._clusters(copies),
            items=self._found_items(),
            warnings=self._warnings,
        )

    def _copy_earlier(self) -> None:
        for curation in self._seen:
            shift = len(self._places) + len(self._earlier_places)
            self._earlier_places += [place.path for place in curation._places]
            documents = curation._store.rows(curation._manifest.scan, "documents")
            for start, verdicts in curation._verdicts.chunks():
                kept, stop = verdicts["reason"] == 0, start + len(verdicts)
                rows = documents.rows(start, stop)[kept]
                rows["place"] += shift
                _append(self._earlier, rows)
                if self._near:
                    signatures = curation._store.rows(curation._manifest.scan, "signatures")
                    _append(self._earlier_signatures, signatures.rows(start, stop)[kept])

    def _judged(self) -> RowFile:
        """By all that needs no other document. The first step that objects gives the reason."""
        criteria, quality, states = (
            self._criteria,
            self._criteria.quality,
            self._file("judged", _STATE),
        )
        common, hits, foreign, judged = self._common_grams(), 0, 0, 0
        rule_numbers = np.array([0, *map(self._numbers.get, quality.reasons)])
        for start, rows in self._documents.chunks():
            found = {"bad_record": rows["where"] == BAD, "where": rows["where"] != 0}
            if ENGLISH in criteria.rules:
                found["language"] = (
                    rows["english"] <= criteria.settings["english.language_threshold"]
                )
            out = np.zeros(len(rows), _STATE)
            out["item"] = out["exact"] = -1
            reasons = out["reason"]
            for reason, objects in found.items():
                reasons[(reasons == 0) & objects] = self._numbers.get(reason, 0)
            if quality.reasons:
                measures = self._store.rows(self._scan, "measures").rows(start, start + len(rows))
                measures = measures[reasons == 0]
                foreign, judged = (
                    foreign + int(quality.foreign(measures).sum()),
                    judged + len(measures),
                )
                reasons[reasons == 0] = rule_numbers[quality.judge(measures)]
            reasons[(reasons == 0) & (rows["filter"] != 0)] = self._numbers.get("filter", 0)
            if common is not None:
                out["item"] = self._items_held(rows, hits, reasons == 0, common)
                reasons[out["item"] >= 0] = self._numbers["contaminated"]
                hits += int(rows["hits"].sum(dtype=np.int64))
            _append(states, out)
        if foreign > _FOREIGN_SHARE * judged:
            self._warnings.append(
                f"The rules are made for English prose, and {foreign:,} of {judged:,} documents "
                "look like another language, or code. Leave out --rules for those, or keep English "
                "alone with --rules english."
            )
        return states

    def _hits(self, rows: Any, start: int) -> Iterator[tuple[Ints, Any]]:
        """The grams of `rows`, which begin at `start`, a part at a time, each with its row."""
        offsets, file = offsets_of(rows["hits"]), self._store.rows(self._scan, "hits")
        cuts = np.searchsorted(offsets, np.arange(0, offsets[-1], _HITS_AT_ONCE), "right") - 1
        bounds = np.unique([*cuts, len(rows)]).tolist()
        for first, stop in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
            owners = np.arange(first, stop).repeat(rows["hits"][first:stop])
            yield owners, file.rows(start + int(offsets[first]), start + int(offsets[stop]))

    def _common_grams(self) -> Any:
        if not (benchmarks := self._benchmarks):
            return None
        limit, start = self._criteria.settings["contamination.max_documents"], 0
        counter = CommonGrams(len(benchmarks.finder.grams.grams), limit)
        for first, rows in self._documents.chunks():
            hashes = rows["digest"][:, 0]
            if self._near and rows["hits"].any():  # Near copies of one page mostly count as one.
                signatures = self._store.rows(self._scan, "signatures").rows(
                    first, first + len(rows)
                )
                values = signatures[:, :2].copy().view("<u4")[:, 0].astype(np.uint64)
                hashes = np.where(values, values << np.uint64(32), hashes)
            for owners, grams in self._hits(rows, start):
                counter.add(grams, hashes[owners])
            start += int(rows["hits"].sum(dtype=np.int64))
        if len(common := np.flatnonzero(counter.common)):
            first = benchmarks.items[benchmarks.items_of(common)[0].min()]
            self._warnings.append(
                f"{len(common):,} n-grams of the benchmarks, some from {first.path}:{first.line}, "
                f"are in more than {limit:,} documents each, and were ignored as common. "
                "--set contamination.max_documents=none drops those documents too."
            )
        if benchmarks.unusable:
            self._warnings.append(
                f"{benchmarks.unusable:,} of the {len(benchmarks.items):,} benchmark items have "
                "too few words to be looked for."
            )
        return counter.common

    def _items_held(self, rows: Any, start: int, wanted: Any, common: Any) -> Ints:
        """For each wanted row, the item of which it holds the most, or -1."""
        assert self._benchmarks
        named, total = np.full(len(rows), -1), len(self._holders)
        for owners, grams in self._hits(rows, start):
            counted = wanted[owners] & ~common[grams]
            items, counts = self._benchmarks.items_of(grams[counted])
            pairs, shared = np.unique(
                owners[counted].repeat(counts) * total + items, return_counts=True
            )
            owners, items = np.divmod(pairs[np.argsort(-shared, kind="stable")], total)
            self._holders += np.bincount(items, minlength=total)
            holders, firsts = np.unique(owners, return_index=True)
            named[holders] = items[firsts]
        return named

    def _with_exact_twins(self, states: RowFile) -> RowFile:
        earlier, result = len(self._earlier), self._file("with-exact", _STATE)

        def digests() -> Iterator[tuple[Ints, Any]]:
            for start, rows in self._earlier.chunks():
                yield start + np.arange(len(rows)), rows["digest"]
            for (start, rows), (_, state) in zip(
                self._documents.chunks(), states.chunks(), strict=True
            ):
                left = np.flatnonzero(state["reason"] == 0)
                yield earlier + start + left, rows["digest"][left]

        found = duplicates.exact_candidates(digests(), earlier + len(states), earlier, self._work)
        for start, state in states.chunks():
            rows, twins = found.take(start)
            exact = state["exact"]
            exact[rows] = twins
            inside = exact >= earlier + start  # The first in a chunk may have a twin before it.
            further = exact[exact[inside] - earlier - start]
            exact[inside] = np.where(further >= 0, further, exact[inside])
            _append(result, state)
        return result

    def _near_candidates(self, states: RowFile, similarity: float) -> Candidates:
        earlier, signatures = len(self._earlier), self._store.rows(self._scan, "signatures")

        def signed() -> Iterator[tuple[Ints, Any]]:
            for start, values in self._earlier_signatures.chunks():
                left = np.flatnonzero(values.any(axis=1))
                yield start + left, values[left]
            for (start, values), (_, state) in zip(
                signatures.chunks(), states.chunks(), strict=True
            ):
                left = np.flatnonzero(
                    (state["reason"] == 0) & (state["exact"] < 0) & values.any(axis=1)
                )
                yield earlier + start + left, values[left]

        total = earlier + len(states)
        return duplicates.near_candidates(signed(), total, earlier, self._work, similarity)

    def _verdicts(self, states: RowFile, copies: Spill) -> Iterator[tuple[Any, Any]]:
        similarity, earlier = self._criteria.settings["near.similarity"], len(self._earlier)
        near_twins, near_equal = (
            self._file("near-twins", np.int64),
            self._file("near-equal", np.int64),
        )
        found_items = np.append(np.cumsum(self._holders > 0) - 1, 0)
        with ExitStack() as held:
            if self._near:
                candidates = self._near_candidates(states, similarity)
                confirm = Confirmer(
                    self._earlier_signatures,
                    self._store.rows(self._scan, "signatures"),
                    near_twins,
                    lambda path: held.enter_context(open(path, "rb")).fileno(),
                )
            for (start, rows), (_, state) in zip(
                self._documents.chunks(), states.chunks(), strict=True
            ):
                out = np.zeros(len(rows), VERDICT)
                for name in "line", "check", "place":
                    out[name] = rows[name]
                out["reason"], out["detail"] = state["reason"], found_items[state["item"]]
                twins = state["exact"].copy()
                out["reason"][twins >= 0] = self._numbers.get("exact_duplicate", 0)
                if self._near:
                    near, equal = confirm(start, len(rows), candidates, similarity)
                    _append(near_twins, near)
                    _append(near_equal, equal)
                    # A copy of a near duplicate is as like the one that stays.
                    own = np.flatnonzero(twins >= earlier)
                    near[own] = gather(near_twins, twins[own] - earlier)
                    equal[own] = gather(near_equal, twins[own] - earlier)
                    like = near >= 0
                    out["reason"][like] = self._numbers["near_duplicate"]
                    twins[like], out["detail"][like] = near[like], equal[like]
                has_twin, out["twin_place"] = twins >= 0, -1
                stay = self._rows_of(twins[has_twin])
                out["twin_place"][has_twin], out["twin_line"][has_twin] = (
                    stay["place"],
                    stay["line"],
                )
                duplicates.count_copies(copies, twins[has_twin])
                yield rows, out

    def _rows_of(self, numbers: Ints) -> Any:
        rows, own = np.empty(len(numbers), DOCUMENT), numbers >= len(self._earlier)
        rows[own] = gather(self._documents, numbers[own] - len(self._earlier))
        rows[~own] = gather(self._earlier, numbers[~own])
        return rows

    def _count(self, reasons: Any, sizes: Any) -> None:
        documents = np.bincount(reasons, minlength=len(self._funnel)).tolist()
        total = np.bincount(reasons, sizes, minlength=len(self._funnel)).tolist()
        for row, count, size in zip(self._funnel, documents, total, strict=True):
            row.documents, row.bytes = row.documents + count, row.bytes + int(size)

    def _clusters(self, copies: Spill) -> list[DuplicateCluster]:
        paths = [*(place.path for place in self._places), *self._earlier_places]
        total, clusters = len(self._earlier) + len(self._documents), []
        for size, number in duplicates.largest_clusters(copies, total, _CLUSTERS_SHOWN):
            (row,) = self._rows_of(np.array([number]))
            clusters.append(
                DuplicateCluster(*origin_of(paths[row["place"]], int(row["line"])), size)
            )
        return clusters

    def _found_items(self) -> list[FoundItem]:
        found = []
        for number in np.flatnonzero(self._holders).tolist():
            assert self._benchmarks
            path, line, texts = self._benchmarks.items[number]
            text = " | ".join(texts)
            found.append(FoundItem(path, line, text[:_ITEM_CHARS], int(self._holders[number])))
        return found


def _append(file: RowFile, rows: Any) -> None:
    with open(file.path, "ab") as opened:
        opened.write(rows.tobytes())


def _empty_funnel(criteria: Criteria, with_benchmarks: bool) -> list[FunnelRow]:
    """Every reason that can be given, in the order of the steps."""
    steps = {"kept": "kept", "bad_record": "reading"}
    if criteria.where:
        steps["where"] = "--where"
    if ENGLISH in criteria.rules:
        steps["language"] = ENGLISH
    for name in criteria.rules:
        for reason in quality_of([name], criteria.settings).reasons:
            steps.setdefault(reason, name)
    if criteria.filters:
        steps["filter"] = "--filter"
    if with_benchmarks:
        steps["contaminated"] = "--against"
    if criteria.dedup != "none":
        steps["exact_duplicate"] = "duplicates"
    if criteria.dedup == "near":
        steps["near_duplicate"] = "duplicates"
    return [FunnelRow(step, reason) for reason, step in steps.items()]
