"""A finished curation, opened."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from tokenmill.core.errors import ConfigError
from tokenmill.core.files import StrPath
from tokenmill.corpus.origins import Origin
from tokenmill.curation.explaining import Explainer
from tokenmill.curation.store import VERDICT, CurationStore, Place, RowFile, origin_of
from tokenmill.curation.summary import summary_of


class Drop(NamedTuple):
    path: str
    line: int
    reason: str
    twin: Origin | None  # The copy that stays.
    item: Origin | None  # The benchmark item that it holds.


class Curation:
    """The verdicts that `curate` wrote to the folder or URL `path`. `counts` has the number of
    documents for each reason that took any, and for `kept`. `summary` has the lines that the
    command prints.
    """

    def __init__(self, path: StrPath) -> None:
        self._store = CurationStore(os.fspath(path))
        if (manifest := self._store.read_manifest()) is None:
            unfinished = (self._store.folder / "scan.partial").exists()
            fix = "Run `tokenmill curate` again to finish it" if unfinished else "Check the path"
            raise ConfigError(f"There is no finished curation at {os.fspath(path)}. {fix}.")
        self._manifest = manifest
        self.path: str = self._store.path
        self.counts: dict[str, int] = {
            row.reason: row.documents
            for row in manifest.funnel
            if row.documents or row.reason == "kept"
        }
        self.summary: tuple[str, ...] = tuple(summary_of(manifest))

    @cached_property
    def _verdicts(self) -> RowFile:
        return RowFile(str(self._store.file(self._manifest.verdicts)), VERDICT)

    @cached_property
    def _places(self) -> list[Place]:
        earlier = (Place(-1, path) for path in self._manifest.earlier_places)
        return [*self._store.places(self._manifest.scan), *earlier]

    def dropped(self) -> Iterator[Drop]:
        """The documents that go, in input order. Each has a `path`, a `line` and a `reason`, and
        as an `Origin` or None its `twin`, the copy that stays, and the benchmark `item` it holds.
        """
        places, funnel = self._places, self._manifest.funnel
        for _, rows in self._verdicts.chunks():
            for line, _, twin_line, place, twin_place, detail, number in rows[
                rows["reason"] != 0
            ].tolist():
                reason, twin, item = funnel[number].reason, None, None
                if twin_place >= 0:
                    twin = origin_of(places[twin_place].path, twin_line)
                if reason == "contaminated":
                    found = self._manifest.items[detail]
                    item = Origin(found.path, found.line)
                yield Drop(*origin_of(places[place].path, line), reason, twin, item)

    def why(self, path: StrPath, line: int) -> str:
        """What became of the documents on this line of an input, and their text."""
        explainer = Explainer(self._store, self._manifest, self._verdicts, self._places)
        return "\n".join(explainer.explain(os.fspath(path), line))

    def __repr__(self) -> str:
        kept, total = self.counts["kept"], sum(self.counts.values())
        return f"Curation({self.path!r}, {kept:,} of {total:,} kept)"
