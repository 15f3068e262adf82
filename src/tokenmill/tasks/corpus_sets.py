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
from tokenmill.core.config import require
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.ranks import Share
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.splits import split_weights
from tokenmill.loader.loader import Loader
from tokenmill.loader.mixture_spec import parse_mixture
from tokenmill.objectives.base import Objective
from tokenmill.objectives.causal import Causal
from tokenmill.objectives.cloze import Cloze
from tokenmill.objectives.infilling.objective import BlankInfilling
from tokenmill.objectives.streams import CausalStreams
from tokenmill.runs.data_history import BatchSpec, SourceSpec
from tokenmill.tasks.corpus_data import CorpusData, InfillingData
from tokenmill.tasks.corpus_notes import (
    cut_conversations,
    describe_passes,
    has_targets,
    tail_splits,
)
from tokenmill.tokenizers.base import require_same_tokenizer
from tokenmill.train.experiment import Batches
from tokenmill.train.loop import Batch, OwnRows
from tokenmill.train.settings import TrainConfig

_log = logging.getLogger(__name__)
FixedSet = Callable[[], Iterable[Batch]]
_Mixture = list[tuple[Corpus, float]]
_TRAIN, _VALID, _TEST = 0, 1, 2
_PROMPTS, _PROMPT_TOKENS = 4, 12


class CorpusSets:
    def __init__(self, data: CorpusData, *, seed: int, train: TrainConfig) -> None:
        if not data.train:
            raise ConfigError("data.train is not set. Name a corpus: --set data.train=CORPUS")
        self._data = data
        self.weights: dict[str, float] = {}  # Of the sets of a mixture, as they are made.
        self._scored: dict[str, list[Corpus]] = {}  # The corpora of each group of sets.
        self._sampled: dict[str, None] = {}  # The groups that are scored on a part of their text.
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
            shuffle_split=data.shuffle_split,
            objective=objective.settings(),
            batch_size=data.batch_size,
            seed=seed,
            order=data.order,
        )
        self.train = train.in_steps(self._steps_per_epoch)
        if data.order == "megatron":
            samples = self.train.last_step * data.batch_size
            self.batch_spec = replace(self.batch_spec, num_samples=samples)
        if isinstance(data, InfillingData) and data.supervised:
            self.batch_spec = replace(
                self.batch_spec, pool=self._pool(data), pool_share=data.supervised_share
            )

    def _steps_per_epoch(self) -> float:
        """For as many rows as all drawn corpora have. Supervised steps come on top."""
        data, objective = self._data, self._data.objective(self._data.seq_length)
        drawn = [corpus for corpus, weight in self._splits(self.batch_spec, _TRAIN) if weight]
        rows = sum(objective.order(x, self.batch_spec.seed).samples_per_epoch for x in drawn)
        share = data.supervised_share if isinstance(data, InfillingData) and data.supervised else 0
        require(share < 1, "data.supervised_share", share, "less than 1, or set train.steps")
        return rows / data.batch_size / (1 - share)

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

    def batches(self, prefetch: int, share: Share) -> Batches:
        """Of this replica's rows alone, unless each row belongs to one source's stream."""
        data, objective = self._data, self._data.objective(self._data.seq_length)
        if isinstance(objective, CausalStreams) and len(self.batch_spec.sources) > 1:
            share = Share(0, 1)
        cloze = self._cloze(data) if isinstance(data, InfillingData) and data.supervised else None
        batches = self._loader = self.batch_spec.batches(
            objective, cloze, self._open, backend="torch", prefetch=prefetch, **share._asdict()
        )
        for corpus, objective in self._trained():
            if not isinstance(objective, BlankInfilling) and not has_targets(corpus):
                raise DataError(
                    f"{corpus.name} has no targets: its loss mask is 0 for every token. Build it "
                    "from records that have answers, or leave it out."
                )
        samples = self.batch_spec.num_samples
        if not samples and share.world_size == 1:
            return batches
        return _Training(batches, samples, data.seq_length if share.world_size > 1 else None)

    def _trained(self) -> list[tuple[Corpus, Objective]]:
        """The training splits that are drawn from and have a loss mask."""
        data = self._data
        specs = [(self.batch_spec, data.objective(data.seq_length))]
        if isinstance(data, InfillingData) and self.batch_spec.pool:
            specs.append((self.batch_spec.pool, self._cloze(data)))
        return [
            (corpus, objective)
            for spec, objective in specs
            if any(self._open(source.path).store.has_mask for source in spec.sources)
            for corpus, weight in self._splits(spec, _TRAIN)
            if weight and corpus.store.has_mask
        ]

    def fingerprints(self) -> dict[str, str]:
        return {
            f"data.{key}": replace(self.batch_spec, sources=sources).content()
            for key, sources in self._named.items()
        }

    def validation_sets(self, batches: int) -> dict[str, FixedSet]:
        """`valid`, or `valid/NAME` for each corpus of several; and `supervised/NAME`."""
        sets = self._sets("valid", self._parts("valid", _VALID), self._eval_objective(), batches)
        if isinstance(self._data, InfillingData) and (pool := self.batch_spec.pool):
            parts = self._splits(pool, _VALID)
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
        documents = itertools.islice(filter(len, corpora[0][0]), _PROMPTS)
        words = min(_PROMPT_TOKENS, self._data.seq_length // 2)
        return [self.tokenizer.decode(ids[:words]) for ids in documents]

    def set_notes(self, batches: int) -> list[str]:
        """What the scores stand for. Call it once the sets are made."""
        notes = []
        if groups := list(dict.fromkeys(name.partition("/")[0] for name in self.weights)):
            notes.append(f"In {' and '.join(groups)}, each corpus has its weight in the mixture.")
        if self._sampled:
            rows = batches * (self._data.eval_batch_size or self._data.batch_size)
            notes.append(
                f"The scores of {', '.join(self._sampled)} are of a sample, {rows:,} rows of a "
                "corpus. For more, raise train.eval_batches."
            )
        return notes

    def warnings(self) -> list[str]:
        data, found = self._data, []
        trained = {source.fingerprint for source in self._named["train"] if source.weight != 0}
        for key, part, use in ("valid", _VALID, "validation"), ("test", _TEST, "the test set"):
            if any(source.fingerprint in trained for source in self._named.get(key, ())):
                found.append(
                    f"data.{key} has a corpus of data.train, so the run trains on what it scores. "
                    f"Name another, or leave data.{key} out."
                )
            # One line is enough: the test split lies behind the validation split.
            is_tail = key not in self._named and not data.shuffle_split and key in self._scored
            if is_tail and (key == "valid" or "valid" not in self._scored or data.valid):
                found += tail_splits([x for x, _ in self._splits(self.batch_spec, part)], use)
        return found + self._cut_conversations()

    def _cut_conversations(self) -> list[str]:
        data, trained = self._data, self._trained()
        found = cut_conversations(
            [corpus for corpus, objective in trained if not isinstance(objective, Cloze)],
            data.objective(data.seq_length),
            use="training",
            key="data.seq_length",
            is_megatron=data.order == "megatron",
        )
        if isinstance(data, InfillingData) and data.supervised:
            found += cut_conversations(
                [corpus for corpus, objective in trained if isinstance(objective, Cloze)],
                self._cloze(data),
                use="supervised steps",
                key="data.supervised_seq_length",
            )
        key = "data.eval_seq_length" if data.eval_seq_length else "data.seq_length"
        for group, use in ("valid", "validation"), ("test", "the test"):
            corpora = self._scored.get(group, [])
            found += cut_conversations(corpora, self._eval_objective(), use=use, key=key)
        return found

    def passes(self, steps: int) -> str:
        """Over each training split, after `steps` more. Ahead, only full rows can be counted."""
        data, spec = self._data, self.batch_spec
        objective, report = data.objective(data.seq_length), self._loader.report()
        is_streams = isinstance(objective, CausalStreams)
        rows = [entry["weight"] * data.batch_size for entry in report]
        if is_streams and len(spec.sources) > 1:
            rows = [each.batch_size for each in spec.by_source(self._open)]
            drawn = [each.sources[0] for each in spec.by_source(self._open)]
        else:
            drawn = [*spec.sources, *(spec.pool.sources if spec.pool else ())]
        if steps and not (
            is_streams or (isinstance(objective, Causal) and data.packing == "stream")
        ):
            return ""
        names = _labels([source.path for source in drawn])
        passes = dict.fromkeys(names, 0.0)
        for name, source, entry, count in zip(names, drawn, report, rows, strict=True):
            passes[name] += entry["passes"]
            if steps and (split := spec.part(self._open(source.path), _TRAIN)):
                passes[name] += steps * count * data.seq_length / split.num_tokens
        return describe_passes(passes)

    def describe_sources(self, steps: int) -> list[str]:
        """Each one's weight, and its passes after `steps`. Rows are taken to be full."""
        lines, spec = [], self.batch_spec
        shares = [
            (spec, 1 - spec.pool_share),
            *([(spec.pool, spec.pool_share)] if spec.pool else []),
        ]
        for each, share in shares:
            mixture = self._splits(each, _TRAIN)
            total = sum(weight for _, weight in mixture)
            names = _labels([corpus.path for corpus, _ in mixture])
            for name, (corpus, weight) in zip(names, mixture, strict=True):
                rows = steps * share * each.batch_size * weight / total
                # A supervised row is one document.
                epoch = corpus.num_tokens / self._data.seq_length if each is spec else len(corpus)
                lines.append(
                    f"  {name}: weight {share * weight / total:.4g}, {corpus.num_tokens:,} tokens "
                    f"to train on, {rows / epoch if weight else 0:,.2f} passes"
                )
        return lines

    def _eval_objective(self) -> Objective:
        return self._data.objective(self._data.eval_seq_length or self._data.seq_length)

    def _parts(self, key: str, part: int) -> _Mixture:
        if key in self._named:
            return [(self._open(x.path), self._weight(x)) for x in self._named[key]]
        return self._splits(self.batch_spec, part)

    def _splits(self, spec: BatchSpec, part: int) -> _Mixture:
        found = ((spec.part(self._open(x.path), part), self._weight(x)) for x in spec.sources)
        return [(corpus, weight) for corpus, weight in found if corpus is not None]

    def _weight(self, source: SourceSpec) -> float:
        return self._open(source.path).num_tokens if source.weight is None else source.weight

    def _sets(
        self, group: str, mixture: _Mixture, objective: Objective, batches: int
    ) -> dict[str, FixedSet]:
        weights = [weight for _, weight in mixture]
        if len(mixture) > 1 and (min(weights) < 0 or not any(weights)):
            raise ConfigError(f"data.{group} has the weights {weights}. Give them above 0.")
        names = [f"{group}/{name}" for name in _labels([corpus.path for corpus, _ in mixture])]
        sets = {
            name: self._fixed(name, corpus, objective, batches)
            for name, (corpus, _) in zip(
                names if len(names) > 1 else [group], mixture, strict=False
            )
        }
        for name, weight in zip(names, weights, strict=True) if len(names) > 1 else ():
            self.weights[name] = self.weights.get(name, 0) + weight / sum(weights)
        if mixture:
            self._scored[group] = [corpus for corpus, _ in mixture]
        return sets

    def _fixed(self, name: str, corpus: Corpus, objective: Objective, batches: int) -> FixedSet:
        """The seed is fixed too, so that runs of different seeds are scored on the same samples."""
        rows = self._data.eval_batch_size or self._data.batch_size
        loader = Loader(corpus, objective, batch_size=rows, world_size=1, backend="torch", epochs=1)
        start = loader.state_dict()

        def again() -> Iterator[Batch]:
            loader.load_state_dict(start)
            return itertools.islice(loader, batches)

        # Refused now, and not after the steps that lead to the first evaluation.
        if corpus.store.has_mask and not any(batch["loss_mask"].any() for batch in again()):
            raise DataError(
                f"the set {name} has no targets: no token has loss in the rows that it takes from "
                f"{corpus.name}. Give it documents that have answers and fit in data.seq_length, "
                "or raise train.eval_batches."
            )
        # Counting rows may take a pass over the index, which a large corpus is spared.
        is_large = corpus.num_tokens > (batches * rows + 1) * objective.settings()["seq_length"]
        if is_large or loader.samples_per_epoch > batches * rows:
            self._sampled[name.partition("/")[0]] = None
        return again


def _labels(paths: list[str]) -> list[str]:
    """Each corpus's name, or its path where that is needed to tell them apart."""
    uses = Counter(map(os.path.basename, paths))
    return [name if uses[name := os.path.basename(path)] == 1 else path for path in paths]


@dataclass(frozen=True)
class _Training:
    loader: Batches
    samples: int | None  # Of the whole run, in Megatron's order.
    own_length: int | None  # The rows' usual length, if they are only this replica's.

    def __iter__(self) -> Iterator[Batch]:
        if (length := self.own_length) is None:
            return iter(self.loader)
        return (OwnRows(batch, length) for batch in self.loader)

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, allow_change: bool = False) -> None:
        saved = state.get("settings", {}).get("num_samples")
        if self.samples and saved not in (None, self.samples):  # The loader would name no key.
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
