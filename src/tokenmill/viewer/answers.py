"""The answer to each of the page's questions, as JSON data. None writes to what it shows."""

from __future__ import annotations

import math
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

from tokenmill.core.config import flatten, from_data
from tokenmill.core.errors import ConfigError, DataError, TokenmillError
from tokenmill.core.files import read_json
from tokenmill.core.remote import is_url
from tokenmill.corpus.corpus import Corpus
from tokenmill.curation.curation import Curation
from tokenmill.curation.evidence import Evidence
from tokenmill.curation.store import MANIFEST
from tokenmill.loader.row_text import token_texts
from tokenmill.retrieval.building import has_index
from tokenmill.retrieval.index import Index
from tokenmill.retrieval.searching import search_indexes
from tokenmill.runs.data_history import read_phases
from tokenmill.runs.folder import RunFolder
from tokenmill.runs.metrics import last_step, resumed_steps
from tokenmill.runs.tracing import RunData
from tokenmill.viewer.curves import AXES, Curves
from tokenmill.viewer.shelf import Shelf, name_of, named
from tokenmill.viewer.steps import StepText

_ROWS, _DOCUMENTS, _HITS = 8, 20, 20  # On a page.
_EXCERPT_TOKENS, _PAGE_TOKENS = 120, 4000
_SHOWN_INPUTS, _SHOWN_STEPS = 200, 12
_MOST_UNINDEXED = 50_000_000  # Tokens. So many are indexed in a temporary folder, in seconds.

QUESTIONS = ["items", "curves", "config", "step", "corpus", "documents", "document", "search"]
QUESTIONS += ["curation", "rule", "clusters", "cluster"]


class Answers:
    """Each of `QUESTIONS` is an address under /api, and its arguments are the query's."""

    def __init__(self, shelf: Shelf, device: str) -> None:
        self._shelf, self._device = shelf, device
        self._scratch = tempfile.TemporaryDirectory(prefix="tokenmill-view-")
        self._scoring, self._searching = threading.Lock(), threading.Lock()
        self._wanted: StepText | None = None
        # Each is kept under a key that changes with its files.
        self._curves = lru_cache(64)(Curves)
        self._steps = lru_cache(8)(lambda path, step, *_: StepText(path, step))
        self._descriptions: dict[str, Any] = {}
        self._corpora: dict[tuple[str, str], Corpus] = {}
        self._indexes: dict[Corpus, Index] = {}
        self._evidence = lru_cache(4)(lambda path, _: Evidence(Curation(path), shelf.holds))

    def prepare(self) -> None:
        """Read the curves that the first page shows, while the browser starts."""
        for run in sorted(map(self._state, self._shelf.runs), key=lambda x: -x["changed"])[:8]:
            with suppress(TokenmillError):
                self.curves(run["name"])

    def close(self) -> None:
        self._scratch.cleanup()

    def items(self) -> dict[str, Any]:
        (shelf := self._shelf).look()
        return {
            "runs": [self._state(name) for name in shelf.runs],
            "corpora": list(shelf.corpora),
            "curations": list(shelf.curations),
            "refused": shelf.refused,
            "has_torch": find_spec("torch") is not None,
        }

    def _run(self, name: str) -> RunFolder:
        return RunFolder(named(self._shelf.runs, name))

    def _state(self, name: str) -> dict[str, Any]:
        run, state = self._run(name), {"name": name, "corpora": self._shelf.trained_on[name]}
        try:
            changed = max(
                path.stat().st_mtime for path in [run.metrics, *run.evaluations.glob("*")]
            )
            return state | {"step": last_step(run.metrics), "changed": changed}
        except (TokenmillError, OSError):
            return state | {"step": 0, "changed": 0}

    def curves(
        self, run: str, axis: str = "step", low: float = -math.inf, high: float = math.inf
    ) -> dict[str, Any]:
        if axis not in AXES:
            raise ConfigError(f"there is no axis {axis}. Choose from: {', '.join(AXES)}.")
        folder, problems = self._run(run), []
        curves = self._curves(folder.metrics)
        found = curves.described(axis, low, high, _evaluations(folder))
        if count := found.pop("damaged_lines"):
            problems.append(f"Damaged lines of {name_of(folder.metrics)} are left out: {count:,}.")
        for read in _changes, _resumes, _check_record:
            try:
                found["marks"] += list(read(folder))
            except TokenmillError as error:
                problems.append(str(error))
        marks = sorted(found["marks"], key=lambda mark: mark["step"])
        return found | {"marks": curves.placed(marks, axis), "problems": problems}

    def config(self, run: str) -> dict[str, Any]:
        if (record := self._run(run).read_record()) is None:
            raise DataError(f"{run} has no config.json yet.")
        return flatten(record.config)

    def step(self, run: str, step: int, page: int = 0, loss: int = 0, order: str = "") -> Any:
        folder = self._run(run)
        self._refuse_urls(folder)
        if step > (reached := (curves := self._curves(folder.metrics)).last_step()):
            raise ConfigError(f"{run} has reached step {reached:,}. Choose a step up to that.")
        stamps = [path.stat().st_mtime_ns for path in folder.data_histories()]
        text = self._steps(folder.path, step, *stamps)
        if loss:
            self._score(text)
        numbers = text.order(by_loss=bool(loss) and order != "row")
        found = text.described(numbers[max(page, 0) * _ROWS :][:_ROWS])
        for piece in (piece for row in found["rows"] for piece in row["pieces"]):
            piece["corpus"] = name_of(piece["corpus"])
        (logged,) = curves.placed([{"step": step}], "step")
        return found | {"page_rows": _ROWS, "logged_loss": logged["loss"]}

    def _score(self, text: StepText) -> None:
        """A large step takes minutes on a CPU, so the last one asked for ends the others' work."""

        def check() -> None:
            if self._wanted is not text:
                raise ConfigError("another step was opened meanwhile. Reload this one.")

        self._wanted = text
        with self._scoring:
            text.score(self._device, check)

    def _refuse_urls(self, run: RunFolder) -> None:
        for source in self._shelf.sources_of(run):
            if is_url(source.path):
                raise ConfigError(
                    f"This run read {source.path}, and the viewer opens no URL. Use `tokenmill "
                    "trace --text`."
                )

    def _corpus(self, name: str) -> Corpus:
        """The same object while its content lasts, so that its tokenizer is loaded once."""
        corpus = self._shelf.corpus(name)
        return self._corpora.setdefault((name, corpus.fingerprint), corpus)

    def corpus(self, corpus: str) -> dict[str, Any]:
        opened = self._corpus(corpus)
        if (key := opened.fingerprint) not in self._descriptions:
            self._descriptions[key] = opened.describe()
        facts = self._descriptions[key]
        shown = "documents", "tokens", "bytes", "vocab_size", "loss_mask", "counts", "lengths"
        inputs = {"inputs": facts["inputs"][:_SHOWN_INPUTS], "input_count": len(facts["inputs"])}
        runs = [name for name, corpora in self._shelf.trained_on.items() if corpus in corpora]
        return {name: facts[name] for name in shown} | inputs | {"runs": runs}

    def documents(self, corpus: str, page: int = 0) -> dict[str, Any]:
        opened = self._corpus(corpus)
        numbers = range(len(opened))[max(page, 0) * _DOCUMENTS :][:_DOCUMENTS]
        found = [_document(opened, number, 0, _EXCERPT_TOKENS) for number in numbers]
        return {"documents": found, "pages": -(-len(opened) // _DOCUMENTS)}

    def document(self, corpus: str, document: int, first: int = 0) -> dict[str, Any]:
        if not 0 <= document < len(opened := self._corpus(corpus)):
            raise ConfigError(f"{corpus} has the documents 0 to {len(opened) - 1:,}. Choose one.")
        found = _document(opened, document, max(first, 0), _PAGE_TOKENS)
        return found | {"documents": len(opened), "page_tokens": _PAGE_TOKENS}

    def search(self, corpus: str, text: str, run: str = "") -> dict[str, Any]:
        """With `run`, each hit has the steps in which that saw it."""
        opened, data, problem = self._corpus(corpus), None, None
        try:
            if run:
                self._refuse_urls(folder := self._run(run))
                data = RunData(folder.path)
        except TokenmillError as error:
            problem = str(error)
        with self._searching:
            if opened not in self._indexes:
                self._indexes[opened] = self._index(opened)
            found = search_indexes([self._indexes[opened]], data, text, _HITS, None)
        for hit in found["hits"]:
            hit["step_count"] = len(steps := hit.get("steps", []))
            hit["steps"] = steps[:_SHOWN_STEPS]
        return found | {"problem": problem}

    def _index(self, corpus: Corpus) -> Index:
        if has_index(corpus.store):
            return Index(corpus)
        if corpus.num_tokens > _MOST_UNINDEXED:
            name = name_of(corpus.path)
            raise ConfigError(f"{name} has no current index. Run `tokenmill index {name}` first.")
        return Index(corpus, folder=tempfile.mkdtemp(dir=self._scratch.name))

    def _curation(self, name: str) -> Evidence:
        manifest = Path(path := named(self._shelf.curations, name), MANIFEST)
        return self._evidence(path, manifest.exists() and manifest.stat().st_mtime_ns)

    def curation(self, curation: str) -> dict[str, Any]:
        return self._curation(curation).overview()

    def rule(self, curation: str, rule: str) -> dict[str, Any]:
        return self._curation(curation).samples(rule)

    def clusters(self, curation: str) -> list[dict[str, Any]]:
        return self._curation(curation).clusters()

    def cluster(self, curation: str, place: int, line: int) -> list[dict[str, Any]]:
        return self._curation(curation).cluster(place, line)


def _document(corpus: Corpus, number: int, first: int, count: int) -> dict[str, Any]:
    ids, mask, origin = corpus[number], corpus.loss_mask(number), corpus.origin(number)
    shown = slice(first, first + count)
    return {
        "document": number,
        "path": origin and origin.path,
        "line": origin and origin.line,
        "tokens": len(ids),
        "first": first,
        "ids": ids[shown].tolist(),
        "text": token_texts(corpus.tokenizer, ids[shown].tolist()),
        "loss_mask": None if mask is None else mask[shown].tolist(),
    }


def _evaluations(run: RunFolder) -> dict[str, list[Any]]:
    """What `tokenmill eval` has found, as lines for each set."""
    sets: dict[str, list[Any]] = {}
    for path in run.evaluations.glob("*/step-*.json"):
        with suppress(TokenmillError):
            for name, scores in (done := _scores_in(path, path.stat().st_mtime_ns)).scores.items():
                sets.setdefault(name, []).append(scores | {"step": done.step})
    return sets


@dataclass(frozen=True, kw_only=True)
class _StoredScores:
    step: int
    scores: dict[str, dict[str, float | None]]


@lru_cache(4096)
def _scores_in(path: Path, stamp: int) -> _StoredScores:
    content = read_json(path)
    kept = (
        {key: content.get(key) for key in ("step", "scores")} if isinstance(content, dict) else {}
    )
    return from_data(_StoredScores, kept)


def _changes(run: RunFolder) -> Iterator[dict[str, Any]]:
    for history in run.data_histories():
        for before, phase in pairwise(read_phases(history)):
            feed, text = phase.feed, "The batches change"
            if feed.content() != before.feed.content():
                names = (f"{x.weight or ''} {os.path.basename(x.path)}" for x in feed.sources)
                text = f"The mixture becomes {', '.join(map(str.strip, names))}"
            yield {"kind": "mixture", "step": phase.first_step, "text": text}


def _resumes(run: RunFolder) -> Iterator[dict[str, Any]]:
    for step in resumed_steps(run.path):
        yield {"kind": "resume", "step": step + 1, "text": f"Resumed after step {step:,}"}


def _check_record(run: RunFolder) -> Iterator[dict[str, Any]]:
    run.read_record()
    yield from ()
