"""Scores and decodes a run's checkpoints from outside its process, and records what is done."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tokenmill.core.config import load_config, save_config, to_data
from tokenmill.core.errors import ConfigError, TokenmillError, did_you_mean
from tokenmill.core.files import storage_errors
from tokenmill.core.keys import derive_key
from tokenmill.core.locks import exclusive
from tokenmill.decoding.beams import BeamSearch
from tokenmill.decoding.generation import decode_checkpoint
from tokenmill.decoding.translating import SEARCH
from tokenmill.evaluate.rebuilding import other_working_folder, rebuilt_job, runs_own_code
from tokenmill.runs.checkpoints import Position
from tokenmill.runs.folder import RunFolder, RunRecord
from tokenmill.runs.metrics import EventsFile, json_numbers
from tokenmill.train.evaluation import Sets, group_of, score_sets, set_names, weights_in
from tokenmill.train.experiment import Job, basis_of
from tokenmill.train.hooks import watched_set

logger = logging.getLogger(__name__)

_FORMAT = "tokenmill evaluation"
_VERSION = 1
_DECODED = "decoded"


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """What was found of one checkpoint."""

    step: int
    scores: dict[str, dict[str, float]]  # By set, then by metric.
    outputs: list[tuple[str, str]]  # Each prompt, with what was decoded from it.


@dataclass(frozen=True, kw_only=True)
class _Done:
    """A file under eval/."""

    step: int
    key: str  # A digest of the checkpoint's state and of what was asked.
    scores: dict[str, dict[str, float | None]] = field(default_factory=dict)
    prompts: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


class Scorer:
    """`prompts` is None for no decoding, empty for the job's own."""

    def __init__(
        self,
        folder: RunFolder,
        record: RunRecord,
        names: Sequence[str],
        prompts: Sequence[str] | None,
        options: dict[str, Any],
        device: str,
    ) -> None:
        self.record = record
        self._folder = folder
        self._options, self._device = options, device
        self.job = rebuilt_job(folder, record, device)
        # A user's code may read other files from here, so such scores count in this folder alone.
        is_local = runs_own_code(self.job) and other_working_folder(record)
        self._scope = (os.getcwd(),) if is_local else ()
        self._sets = _chosen_sets(self.job, names)
        # The sets that are decoded whole, in place of prompts.
        self._decoded = sorted(self._sets) if self.job.decode_set and not prompts else []
        self._prompts = None if prompts is None else tuple(prompts)
        if self._prompts == () and not self._decoded:
            self._prompts = tuple(_own_prompts(self.job))
        if not self._sets and prompts is None:
            raise ConfigError(
                f"{folder.path} has no validation set. Name another set with --on, or --decode."
            )
        watched = watched_set(self.job.config.train, set_names(self.job.eval_sets))
        self._basis = basis_of(record, weights_in(watched, self.job.set_weights))
        for note in self.job.set_notes if self._sets else ():
            logger.info("%s", note)

    def evaluate(self, step: int, *, again: bool) -> Evaluation | None:
        """None if the checkpoint is gone; and unless `again`, if all was recorded before."""
        try:
            return self._evaluate(step, again)
        except (TokenmillError, OSError):
            if self._folder.checkpoints.folder(step).exists():
                raise
        logger.warning("the checkpoint of step %d was removed before it could be read.", step)
        return None

    def _evaluate(self, step: int, again: bool) -> Evaluation | None:
        position = self._folder.checkpoints.position(step)
        keys = {name: self._key_of_set(name, position) for name in self._sets}
        if self._prompts is not None:
            keys[_DECODED] = _key(
                position, self._prompts or self._decoded, sorted(self._options.items())
            )
        found = {name: self._recorded(name, step, key) for name, key in keys.items()}
        done = {name: each for name, each in found.items() if each is not None}
        if len(done) == len(keys) and not again:
            logger.info("Step %d is done already.", step)
            return None
        if (keys if self._decoded else self._sets).keys() - done.keys():
            self.job.driver.load_weights(self._folder.checkpoints.folder(step))
            self._folder.checkpoints.position(step)  # Still there, so no optional file was missed.
        # Decoding comes first, since it reads the checkpoint again.
        for name in sorted(keys.keys() - done.keys(), key=lambda name: (name != _DECODED, name)):
            work = self._decode if name == _DECODED else self._score
            done[name] = work(name, step, keys[name])
            self._record(name, done[name])
        scores: dict[str, dict[str, float]] = {}
        for key in sorted(done, key=lambda name: name == _DECODED):
            for name, own in done[key].scores.items():
                numbers = {metric: math.nan if x is None else x for metric, x in own.items()}
                scores[name] = scores.get(name, {}) | numbers
        return Evaluation(
            step=step,
            scores=scores,
            outputs=[p for d in done.values() for p in zip(d.prompts, d.outputs, strict=True)],
        )

    def _key_of_set(self, name: str, position: Position) -> str:
        """A resume may have changed the sets since the checkpoint was saved, and scored."""
        changed = [self._basis] if self._basis != position.basis else []
        return _key(position, *self._scope, *changed, *weights_in(name, self.job.set_weights))

    def _score(self, name: str, step: int, key: str) -> _Done:
        scores = dict(score_sets(self.job.driver, self._sets[name], self.job.set_weights))
        if name != group_of(name):  # One member does not speak for its group.
            scores = {name: scores[name]}
        with closing(EventsFile(self._place(name), None)) as events:
            for member, values in scores.items():
                events.add(step, values, member)
        return _Done(step=step, key=key, scores={k: json_numbers(x) for k, x in scores.items()})

    def _decode(self, name: str, step: int, key: str) -> _Done:
        checkpoint, prompts = self._folder.checkpoints.folder(step), self._prompts or ()
        options = dict(self._options)
        if (
            self.job.decode_set
            or "coverage_penalty" in options
            or "length_normalization" in options
        ):
            search = SEARCH if self.job.decode_set else BeamSearch()
            options["beams"] = _search(search, options)
        if self.job.decode_set and self._decoded:
            beams, limit = options.pop("beams"), options.pop("max_new_tokens", None)
            if options:
                raise ConfigError(f"a set is decoded by beams. Leave out {next(iter(options))}.")
            found = {each: self.job.decode_set(each, beams, limit) for each in self._decoded}
            prompts, texts = zip(*(x for each in found.values() for x in each.outputs), strict=True)
            scores = {each: json_numbers(x.scores) for each, x in found.items()}
            return _Done(step=step, key=key, scores=scores, prompts=prompts, outputs=texts)
        options["device"] = self._device
        outputs = decode_checkpoint(self._folder.path, checkpoint, list(prompts), **options)
        return _Done(step=step, key=key, prompts=prompts, outputs=tuple(outputs))

    def _place(self, name: str) -> Path:
        place = self._folder.evaluations / quote(name, safe="")
        with storage_errors(place):
            place.mkdir(parents=True, exist_ok=True)
        return place

    def _path(self, name: str, step: int) -> Path:
        return self._place(name) / f"step-{step:08d}.json"

    def _recorded(self, name: str, step: int, key: str) -> _Done | None:
        if not (path := self._path(name, step)).exists():
            return None
        done = load_config(path, _Done, format=_FORMAT, version=_VERSION)
        return done if done.key == key else None

    def _record(self, name: str, done: _Done) -> None:
        busy = f"another process is evaluating {name} in {self._folder.path}. Stop one of the two."
        with exclusive(self._place(name) / ".lock", busy):
            save_config(self._path(name, done.step), done, format=_FORMAT, version=_VERSION)


def _key(position: Position, *asked: object) -> str:
    """The position holds the latest losses, so a step that was trained anew gets another key."""
    return f"{derive_key(repr((to_data(position), asked))):x}"


def _search(usual: BeamSearch, options: dict[str, Any]) -> BeamSearch:
    """Takes the options that it uses out of `options`."""
    given = {
        x: options.pop(x) for x in ("length_normalization", "coverage_penalty") if x in options
    }
    if isinstance(beams := options.get("beams", usual), BeamSearch):
        return replace(beams, **given)
    return replace(usual, num_hyps_per_beam=beams, **given)


def _own_prompts(job: Job) -> list[str]:
    if job.decode_prompts is None or not (prompts := job.decode_prompts()):
        raise ConfigError("this experiment has no prompts of its own to decode. Give --prompt.")
    return prompts


def _chosen_sets(job: Job, names: Sequence[str]) -> dict[str, Sets]:
    """The members of each name, which is that of a set or of a group of sets."""
    sets = {**job.eval_sets, **job.test_sets}
    chosen: dict[str, Sets] = {}
    for name in names or dict.fromkeys(map(group_of, job.eval_sets)):
        if name not in (known := set_names(sets)):
            raise ConfigError(f"this run has no set {name!r}. {did_you_mean(name, known)}")
        chosen[name] = {k: batches for k, batches in sets.items() if name in (k, group_of(k))}
    return chosen
