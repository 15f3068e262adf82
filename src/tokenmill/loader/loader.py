"""Training batches from a corpus or a mixture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.collate.backends import converter
from tokenmill.core.errors import ConfigError, did_you_mean, require_whole
from tokenmill.core.files import StrPath
from tokenmill.core.nested import NestedMap
from tokenmill.core.ranks import find_share
from tokenmill.corpus.corpus import Corpus
from tokenmill.loader.arguments import schedule_of, sources_of
from tokenmill.loader.fetch_ahead import FetchAhead
from tokenmill.loader.locking import LoaderLock
from tokenmill.loader.mixture import MixturePlan
from tokenmill.loader.plan import Draw, Plan, Request
from tokenmill.loader.prefetch import Prefetcher, pinned, require_pinning
from tokenmill.loader.sought import Passages, checked_step, sorted_steps
from tokenmill.loader.source import Piece, build, trace
from tokenmill.loader.torch_dataset import TorchIterable
from tokenmill.objectives.base import Builder, Objective
from tokenmill.order.documents import DocumentOrder
from tokenmill.order.inverse import Holders
from tokenmill.order.streams import StreamsOrder

_ORDERS = ("tokenmill", "megatron")


class Loader(TorchIterable):
    """An iterator of shuffled batches, each a pure function of the data, the seed and the step.

    `data` is a corpus or its path, `{corpus: weight}`, `{name: (corpus, weight)}`, or a string or
    list as for Megatron's `--data-path`. `schedule` maps a count of samples to the weights from
    then on. `batch_size` is global: rank r gets the r-th contiguous slice of the rows. `rank` is
    the data-parallel rank; it and `world_size` default to the launcher's. A loader never ends
    unless it is given `epochs` or `num_samples`; then its last batch is filled up with rows whose
    `loss_mask` is 0. Every batch is new memory, the caller's to keep or change.
    """

    def __init__(
        self,
        data: Corpus | StrPath | Mapping[Any, Any] | Sequence[Any],
        objective: Objective,
        *,
        batch_size: int,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        backend: str = "numpy",
        epochs: int | None = None,
        num_samples: int | None = None,
        schedule: Mapping[int, Any] | None = None,
        order: str = "tokenmill",
        sampler: str | None = None,
        scatter: int | None = None,
        prefetch: int = 0,
        pin_memory: bool = False,
    ) -> None:
        if isinstance(objective, type) or not isinstance(objective, Objective):
            raise ConfigError(
                f"objective is {objective!r}. Give one such as tokenmill.Causal(seq_length=1024)."
            )
        ends = {"epochs": epochs, "num_samples": num_samples}
        require_whole(1, batch_size=batch_size, **{k: v for k, v in ends.items() if v is not None})
        require_whole(0, seed=seed)
        share = find_share(rank, world_size)
        share.require_even(int(batch_size))
        self._convert = converter(backend)
        self._pin_memory = pin_memory
        if pin_memory:
            require_pinning(backend)
        self._prefetcher: Prefetcher[NestedMap | None] = Prefetcher(prefetch)
        sources = sources_of(data)
        self._request = Request(
            sources=sources,
            objective=objective,
            batch_size=int(batch_size),
            seed=int(seed),
            share=share,
            epochs=None if epochs is None else int(epochs),
            num_samples=None if num_samples is None else int(num_samples),
            schedule=schedule_of(schedule, sources),
            sampler=sampler,
            scatter=scatter,
        )
        self._plan, self._order = _plan(order, self._request), order
        corpora = [source.corpus for source in sources]
        self._fetch_ahead = FetchAhead(corpora, int(batch_size))
        # A bare pair knows no special ids, so another corpus speaks for it.
        self._reference = next((c for c in corpora if c.tokenizer_fingerprint), corpora[0])
        self._builder = objective.builder(self._reference)
        self._earlier: tuple[Objective, Builder] | None = None  # For steps before a change.
        self._step = 0
        self._lock = LoaderLock()

    @property
    def step(self) -> int:
        """The step of the last batch that `next` gave; 0 before the first."""
        return self._step

    @property
    def samples_per_epoch(self) -> int:
        """The rows, over all ranks, of one pass over every source that is drawn."""
        return self._plan.samples_per_epoch

    def __next__(self) -> NestedMap:
        with self._lock:
            batch = self._prefetcher.get(self._step + 1, self._batch_or_none)
            if batch is None:
                raise StopIteration
            self._step += 1  # Only now, so that a read that failed can be tried again.
        return batch

    def batch_at(self, step: int) -> NestedMap:
        """This rank's batch of `step`, counted from 1. The loader stays where it is."""
        return self._build(self._draw(step))

    def trace(self, step: int) -> list[list[Piece]]:
        """For each row of `batch_at(step)`, the pieces of documents in it; none for padding."""
        return trace(self._draw(step))

    def steps_of(
        self, corpus: Corpus | StrPath, document: int, until: int | None = None
    ) -> list[int]:
        """The steps up to and including `until` whose `trace` names `corpus[document]`, in order.

        `corpus` is one of the sources, or what they were split from. `until` defaults to `step`.
        """
        until = self._step if until is None else checked_step("until", until)
        corpus = corpus if isinstance(corpus, Corpus) else Corpus(corpus)
        sources = [source.corpus for source in self._request.sources]
        passages = Passages.of_document(corpus, document).among(sources)
        if not any(map(passages.lie_in, sources)):
            raise ConfigError(
                f"This loader does not read {corpus.name}. Give one of its corpora, such as "
                f"{sources[0].path}."
            )
        return sorted_steps(self.steps_holding(passages, range(1, until + 1)).numbers)

    def steps_holding(self, passages: Passages, steps: range) -> Holders:
        return self._plan.steps_holding(passages, steps) if steps else Holders.joined([])

    def report(self, *, epoch_totals: bool = False) -> list[dict[str, Any]]:
        """For each source: `name`, `weight`, `samples`, `passes` and `tokens_dropped` so far.

        `epoch_totals` adds what an epoch of it holds, which may take a pass over its index.
        """
        report = self._plan.report(self._step)
        if epoch_totals:
            request = self._request
            for entry, source in zip(report, request.sources, strict=True):
                order = request.objective.order(source.corpus, request.seed)
                if isinstance(order, StreamsOrder):
                    order = order.for_batch(request.batch_size)
                entry["samples_per_epoch"] = int(order.samples_per_epoch)
                entry["tokens_left_out"] = int(order.tokens_left_out)
                if isinstance(order, DocumentOrder):
                    entry.update(order.report())
        return report

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands, as a little JSON that is equal on all ranks."""
        with self._lock:
            return self._plan.state(self._step)

    def load_state_dict(self, state: Mapping[str, Any], *, allow_change: bool = False) -> None:
        """Go on after the last batch that `state` counts, on any ranks and at any batch size.

        Another mixture, objective or seed needs `allow_change`; each source keeps its progress.
        """
        with self._lock:
            self._prefetcher.reset()
            self._fetch_ahead.reset()
            self._step = self._plan.load(state, allow_change)

    def _draw(self, step: int) -> Draw:
        require_whole(1, step=step)
        if (draw := self._plan.draw(int(step))) is None:
            raise ConfigError(
                f"Step {step} is after this loader's last. Ask for an earlier step, or give it "
                "more epochs or a larger num_samples."
            )
        return draw

    def _batch_or_none(self, step: int) -> NestedMap | None:
        draw = self._plan.draw(step)
        if draw is None:
            return None
        self._fetch_ahead(self._plan, step, draw)
        return self._build(draw)

    def _build(self, draw: Draw) -> NestedMap:
        builder = self._builder
        if draw.objective is not self._request.objective:
            earlier = self._earlier  # Read once: another thread may replace it.
            if earlier is None or earlier[0] is not draw.objective:
                earlier = self._earlier = draw.objective, draw.objective.builder(self._reference)
            builder = earlier[1]
        batch = build(builder, draw)
        for key, array in batch.items():
            value = self._convert(array)
            batch[key] = pinned(value) if self._pin_memory else value
        return batch


def _plan(order: str, request: Request) -> Plan:
    if order not in _ORDERS:
        raise ConfigError(f"order is {order!r}. {did_you_mean(str(order), _ORDERS)}")
    if order == "megatron":
        from tokenmill.loader.megatron import MegatronPlan

        return MegatronPlan(request)
    if request.scatter is not None:
        from tokenmill.loader.scatter import ScatterPlan

        return ScatterPlan(request)
    return MixturePlan(request)
