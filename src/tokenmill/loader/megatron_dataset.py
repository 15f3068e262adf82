"""The numbered items of Megatron's `GPTDataset` or `BlendedDataset`, over our corpora."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_hexdigest

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.keys import digest
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.splits import split_ranges
from tokenmill.loader.plan import Part, Weighted
from tokenmill.order.megatron import MegatronSamples

_log = logging.getLogger(__name__)


class Component:
    """A corpus's samples. A split is cut from its parent again, by sequences as in Megatron."""

    def __init__(self, given: Corpus, seq_length: int, seed: int, num_samples: int | None) -> None:
        self.corpus = given if given.split_of is None else given.split_of[0]
        lengths, self._first_token = self.corpus.sequence_lengths(), 0
        if given.split_of is not None:
            _, spec, number = given.split_of
            own = split_ranges(spec, len(lengths))[number] or range(0)
            self._first_token = int(lengths[: own.start].sum())
            lengths = lengths[own.start : own.stop]
        if (tokens := int(lengths.sum())) <= (0 if num_samples else seq_length):
            raise DataError(
                f"{given.name} has {tokens:,} tokens in {len(lengths):,} sequences, and one row "
                f"of seq_length {seq_length} needs {seq_length + 1}. Give it more documents."
            )
        # A fingerprint knows documents, and this order depends on their sequences too.
        self.num_tokens = tokens
        self.key = digest(
            self.corpus.fingerprint, self._first_token, xxh3_64_hexdigest(lengths.data)
        )
        self.samples = MegatronSamples(
            lengths, seq_length=seq_length, seed=seed, num_samples=num_samples
        )

    def part(self, items: Ints, places: Ints) -> Part:
        pieces = self.samples.pieces(items)
        starts, stops = pieces.starts + self._first_token, pieces.stops + self._first_token
        return Part(self.corpus, pieces._replace(starts=starts, stops=stops), places.tolist())


class MegatronDataset:
    def __init__(
        self, sources: Sequence[Weighted], *, seq_length: int, seed: int, num_samples: int | None
    ) -> None:
        self._blend = None
        given = [source.weight for source in sources if source.weight is not None]
        if len(sources) == 1 and not given:
            self.components = [Component(sources[0].corpus, seq_length, seed, num_samples)]
            self._warn_of_other_splits(sources)
            self.length, self.weights = self.components[0].samples.length, [1.0]
            return
        # Only a blend pays for numba's import.
        from tokenmill.order.megatron_blend import blend, blend_targets, normalized

        wanted: Sequence[int | None] = [None] * len(sources)
        if given:
            if num_samples is None or min(given) <= 0:
                raise ConfigError(
                    f"Megatron's blend by weights needs num_samples, which is {num_samples}, and "
                    f"weights above 0; the least is {min(given)}. Give num_samples as training "
                    "steps times batch_size, or give no weights."
                )
            self.length, wanted = blend_targets(normalized(given), num_samples)
        self.components = [
            Component(source.corpus, seq_length, seed, count)
            for source, count in zip(sources, wanted, strict=True)
        ]
        self._warn_of_other_splits(sources)
        lengths = np.array([component.samples.length for component in self.components], np.int64)
        if not given:
            self.length = min(int(lengths.sum()), num_samples or int(lengths.sum()))
        # Megatron normalizes given weights twice, which can move their last bit.
        weights = normalized(normalized(given) if given else lengths.tolist())
        self.weights = weights.tolist()
        limits = lengths if num_samples is None else np.full_like(lengths, self.length)
        owners, items, counts = blend(weights, limits, self.length)
        self._blend = owners, items
        for number in np.flatnonzero(counts > lengths).tolist():
            raise ConfigError(
                f"Megatron's blend draws {counts[number]:,} samples from "
                f"{sources[number].corpus.name}, which is built with {lengths[number]:,}; Megatron "
                "stops there too. Change num_samples or the weights a little."
            )

    def _warn_of_other_splits(self, sources: Sequence[Weighted]) -> None:
        differing = [
            (source.corpus.name, component.num_tokens, source.corpus.num_tokens)
            for source, component in zip(sources, self.components, strict=True)
            if component.num_tokens != source.corpus.num_tokens
        ]
        if differing:
            _log.warning(
                "%s has %d tokens by sequences, as Megatron splits, and %d by documents%s. Read "
                'the other splits with order="megatron" too, or they may overlap with it.',
                *differing[0],
                f"; {len(differing) - 1:,} more differ too" if differing[1:] else "",
            )

    def owners(self, items: Ints) -> Ints:
        """The number of the source that each item comes from."""
        return np.zeros_like(items) if self._blend is None else self._blend[0][items].astype(int)

    def parts(self, items: Ints) -> list[Part]:
        owners = self.owners(items)
        local = items if self._blend is None else self._blend[1][items]
        return [
            self.components[owner].part(local[places], places)
            for owner in np.unique(owners).tolist()
            for places in [np.flatnonzero(owners == owner)]
        ]
