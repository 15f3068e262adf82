"""The `data.*` keys of a run on corpora, for each kind of objective."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields, make_dataclass
from typing import TYPE_CHECKING, Any, Literal

from tokenmill.core.config import field_types, kind, require, require_counts
from tokenmill.core.errors import ConfigError
from tokenmill.objectives.base import Objective
from tokenmill.objectives.causal import Causal
from tokenmill.objectives.infilling.objective import BlankInfilling
from tokenmill.objectives.streams import CausalStreams


@dataclass(frozen=True, kw_only=True)
class CorpusData:
    train: str | None = None  # A corpus's path without ".bin", or a mixture: "3 web 1 code".
    split: str = "949,50,1"  # Weights of each corpus's training, validation and test documents.
    shuffle_split: bool = False  # Draw those at random, and not from the corpus's end.
    valid: str | None = None  # Corpora of their own, in place of that split.
    test: str | None = None
    seq_length: int
    batch_size: int  # Rows per optimizer step.
    eval_seq_length: int | None = None  # Unset: as in training.
    eval_batch_size: int | None = None
    packing: Literal["stream", "whole"] = "stream"
    isolate_documents: bool = False
    order: Literal["tokenmill", "megatron"] = "tokenmill"
    skip_steps: int | tuple[int, ...] = ()  # These steps read their batch, and update nothing.
    prefetch: int | None = None  # Batches to build ahead. Unset: 2 for an accelerator, else 0.

    def __post_init__(self) -> None:
        counts = "seq_length", "batch_size", "eval_seq_length", "eval_batch_size"
        require_counts(self, "data", *counts)
        require_counts(self, "data", "prefetch", minimum=0)
        require(
            min(self.skipped, default=1) > 0, "data.skip_steps", self.skip_steps, "steps from 1"
        )
        if not isinstance(self.objective(self.seq_length), Causal) and (
            self.packing != "stream" or self.isolate_documents
        ):
            raise ConfigError(
                "data.packing and data.isolate_documents have no effect on this experiment's "
                "objective. Leave them out."
            )

    @property
    def longest(self) -> int:
        return max(self.seq_length, self.eval_seq_length or 0)

    @property
    def skipped(self) -> tuple[int, ...]:
        return (self.skip_steps,) if isinstance(self.skip_steps, int) else self.skip_steps

    def mixtures(self) -> dict[str, str]:
        """The keys that name corpora, as far as they are set."""
        named = {"train": self.train, "valid": self.valid, "test": self.test}
        return {key: text for key, text in named.items() if text}

    def batch_sizes(self) -> list[int]:
        """The rows of each kind of training step."""
        return [self.batch_size]

    @property
    def is_masked(self) -> bool:
        """Whether rows come with `segment_ids` or `sep`."""
        is_causal = isinstance(self.objective(self.seq_length), Causal)
        return not is_causal or self.packing == "whole" or self.isolate_documents

    def objective(self, seq_length: int) -> Objective:
        return Causal(seq_length, packing=self.packing, isolate_documents=self.isolate_documents)


@kind("streams")
@dataclass(frozen=True, kw_only=True)
class StreamData(CorpusData):
    """Each row continues the last step's, for a model with memory."""

    def objective(self, seq_length: int) -> Objective:
        return CausalStreams(seq_length)


if TYPE_CHECKING:
    Blanks = Any
else:  # The options of `BlankInfilling` that a decoder can train on, without the length.
    Blanks = make_dataclass(
        "Blanks",
        [
            (each.name, field_types(BlankInfilling)[each.name], field(default=each.default))
            for each in fields(BlankInfilling)
            if each.name not in ("seq_length", "encoder_decoder")
        ],
        namespace={"__module__": __name__},
        frozen=True,
        kw_only=True,
    )


def blanks_of(preset: str) -> Blanks:
    settings = BlankInfilling.preset(preset).settings()
    return Blanks(**{k: v for k, v in settings.items() if k not in ("objective", "seq_length")})


@kind("infilling")
@dataclass(frozen=True, kw_only=True)
class InfillingData(CorpusData):
    blanks: Blanks = field(default_factory=Blanks)
    supervised: str | None = None  # Corpora of prompts and answers, such as "mnli squad".
    supervised_share: float = 0.1  # Of the steps.
    supervised_seq_length: int | None = None  # Unset: as for the other steps.
    supervised_batch_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, "data", "supervised_seq_length", "supervised_batch_size")
        share = self.supervised_share
        require(0 <= share <= 1, "data.supervised_share", share, "0 to 1")

    @property
    def longest(self) -> int:
        return max(super().longest, self.supervised_seq_length or 0)

    def mixtures(self) -> dict[str, str]:
        return super().mixtures() | ({"supervised": self.supervised} if self.supervised else {})

    def batch_sizes(self) -> list[int]:
        return [self.batch_size, self.supervised_batch_size or self.batch_size]

    def objective(self, seq_length: int) -> BlankInfilling:
        options = asdict(self.blanks)
        if self.blanks.sentinel_token:  # Every length must number the sentinels alike.
            options["max_position_embeddings"] = self.blanks.max_position_embeddings or self.longest
        return BlankInfilling(seq_length, **options)
