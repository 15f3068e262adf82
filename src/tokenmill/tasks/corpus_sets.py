"""Opens the corpora that `data.*` names: the batches to train on, and fixed sets to score."""

from __future__ import annotations

import functools
import itertools
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.splits import split_weights
from tokenmill.loader.loader import Loader
from tokenmill.loader.mixture_spec import parse_mixture
from tokenmill.objectives.base import Objective
from tokenmill.objectives.cloze import Cloze
from tokenmill.objectives.infilling.objective import BlankInfilling
from tokenmill.runs.data_history import BatchSpec, SourceSpec
from tokenmill.tasks.corpus_data import CorpusData, InfillingData
from tokenmill.tokenizers.base import require_same_tokenizer
from tokenmill.train.experiment import Batches
from tokenmill.train.loop import Batch

_log = logging.getLogger(__name__)
FixedSet = Callable[[], Iterable[Batch]]
_VALID, _TEST = 1, 2
_PROMPTS, _PROMPT_TOKENS = 4, 12


class CorpusSets:
    def __init__(self, data: CorpusData, *, seed: int, steps: int) -> None:
        if not data.train:
            raise ConfigError("data.train is not set. Name a corpus: --set data.train=CORPUS")
        self._data = data
        self._open = functools.cache(Corpus)
        self._split = _without(data.split, valid=bool(data.valid), test=bool(data.test))
        self._named = {key: self._sources(text) for key, text in data.mixtures().items()}
        self.corpora = [self._open(s.path) for each in self._named.values() for s in each]
        known = [corpus for corpus in self.corpora if corpus.tokenizer_fingerprint]
        self.reference = (known or self.corpora)[0]
        require_same_tokenizer(
            [(str(corpus.path), corpus.tokenizer_fingerprint) for corpus in known],
            "Build all corpora of a run with one",
            ConfigError,
        )
        objective = data.objective(data.seq_length)
        self.tokenizer, self.special_ids = self.reference.tokenizer, self.reference.special_ids
        if isinstance(objective, BlankInfilling):  # It adds its commands to the tokenizer.
            self.tokenizer = objective.tokenizer(self.reference)
            self.special_ids = self.tokenizer.special_ids
        self.batch_spec = BatchSpec(
            sources=self._named["train"],
            split=self._split,
            objective=objective.settings(),
            batch_size=data.batch_size,
            seed=seed,
            order=data.order,
            num_samples=steps * data.batch_size if data.order == "megatron" else None,
        )
        if isinstance(data, InfillingData) and data.supervised:
            self.batch_spec = replace(
                self.batch_spec, pool=self._pool(data), pool_share=data.supervised_share
            )

    def _sources(self, mixture: str) -> tuple[SourceSpec, ...]:
        named = [(remote.absolute(path), weight) for path, weight in parse_mixture(mixture)]
        return tuple(
            SourceSpec(path=path, fingerprint=self._open(path).fingerprint, weight=weight)
            for path, weight in named
        )

    def _pool(self, data: InfillingData) -> BatchSpec:
        """Unless given, the tasks' weights are GLM's: they grow more slowly than the tasks."""
        sources = tuple(
            replace(source, weight=min(len(self._open(source.path)), 200_000) ** 0.8)
            if source.weight is None
            else source
            for source in self._named["supervised"]
        )
        return replace(
            self.batch_spec,
            sources=sources,
            split=_without(data.split, valid=False, test=True),
            objective=self._cloze(data).settings(),
            batch_size=data.supervised_batch_size or data.batch_size,
        )

    def _cloze(self, data: InfillingData) -> Cloze:
        ids, length = self.special_ids, data.supervised_seq_length or data.seq_length
        return Cloze(seq_length=length, cls_id=ids["cls"], mask_id=ids["mask"], sop_id=ids["sop"])

    def batches(self, prefetch: int) -> Batches:
        data = self._data
        cloze = self._cloze(data) if isinstance(data, InfillingData) and data.supervised else None
        batches = self.batch_spec.batches(
            data.objective(data.seq_length), cloze, self._open, backend="torch", prefetch=prefetch
        )
        return (
            _Planned(batches, self.batch_spec.num_samples)
            if self.batch_spec.num_samples
            else batches
        )

    def fingerprints(self) -> dict[str, str]:
        return {
            f"data.{key}": replace(self.batch_spec, sources=sources).content()
            for key, sources in self._named.items()
        }

    def validation_sets(self, batches: int) -> dict[str, FixedSet]:
        """`valid`, or `valid/NAME` for each corpus of several; and `supervised/NAME`."""
        sets = self._sets("valid", self._parts("valid", _VALID), self._eval_objective(), batches)
        if isinstance(self._data, InfillingData) and (pool := self.batch_spec.pool):
            parts = self._splits(pool.sources, pool.split, _VALID)
            sets |= self._sets("supervised", parts, self._cloze(self._data), batches)
        return sets

    def test_sets(self, batches: int) -> dict[str, FixedSet]:
        try:
            return self._sets("test", self._parts("test", _TEST), self._eval_objective(), batches)
        except DataError as error:
            if self._data.test:
                raise
            _log.info("No test set will be scored. %s", error)  # A small corpus's thousandth.
            return {}

    def prompts(self) -> list[str]:
        """The first words of some validation documents, to watch a model continue."""
        corpora = self._parts("valid", _VALID)
        if self.tokenizer is None or not corpora:
            return []
        documents = itertools.islice(filter(len, corpora[0]), _PROMPTS)
        words = min(_PROMPT_TOKENS, self._data.seq_length // 2)
        return [self.tokenizer.decode(ids[:words]) for ids in documents]

    def _eval_objective(self) -> Objective:
        return self._data.objective(self._data.eval_seq_length or self._data.seq_length)

    def _parts(self, key: str, part: int) -> list[Corpus]:
        if key in self._named:
            return [self._open(source.path) for source in self._named[key]]
        return self._splits(self._named["train"], self._split, part)

    def _splits(self, sources: Iterable[SourceSpec], split: str, part: int) -> list[Corpus]:
        others = ("test",) if part == _VALID else ("validation",)
        found = (self._open(s.path).split(split, allow_empty=others)[part] for s in sources)
        return [corpus for corpus in found if corpus is not None]

    def _sets(
        self, group: str, corpora: list[Corpus], objective: Objective, batches: int
    ) -> dict[str, FixedSet]:
        uses = Counter(os.path.basename(corpus.path) for corpus in corpora)
        sets = {}
        for corpus in corpora:
            name = os.path.basename(corpus.path)
            label = f"{group}/{name if uses[name] == 1 else corpus.path}"
            sets[label if len(corpora) > 1 else group] = self._fixed(corpus, objective, batches)
        return sets

    def _fixed(self, corpus: Corpus, objective: Objective, batches: int) -> FixedSet:
        """The seed is fixed too, so that runs of different seeds are scored on the same samples."""
        rows = self._data.eval_batch_size or self._data.batch_size
        loader = Loader(corpus, objective, batch_size=rows, world_size=1, backend="torch", epochs=1)
        start = loader.state_dict()

        def again() -> Iterator[Batch]:
            loader.load_state_dict(start)
            return itertools.islice(loader, batches)

        return again


@dataclass(frozen=True)
class _Planned:
    """Batches in Megatron's order. The loader's own refusal names no key of an experiment."""

    loader: Batches
    samples: int

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.loader)

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, allow_change: bool = False) -> None:
        if (saved := state.get("settings", {}).get("num_samples")) not in (None, self.samples):
            raise ConfigError(
                f"train.steps times data.batch_size was {saved:,} and is now {self.samples:,}. "
                "data.order=megatron shuffles all of a run's samples together, so another number "
                "would repeat some and skip others. Go back to the old values, or start a new run "
                "folder with model.init_from set to this one."
            )
        self.loader.load_state_dict(state, allow_change=allow_change)


def _without(split: str, *, valid: bool, test: bool) -> str:
    """A set that has corpora of its own takes no share of the training corpora."""
    if not (valid or test):
        return split
    weights = split_weights(split)
    return f"{weights[0]:f},{0 if valid else weights[1]:f},{0 if test else weights[2]:f}"
