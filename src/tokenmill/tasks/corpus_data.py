"""The `data.*` keys of a run on corpora, for each kind of objective."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, make_dataclass
from typing import TYPE_CHECKING, Any, Literal

from tokenmill.core.config import field_types, kind, require, require_counts
from tokenmill.core.errors import ConfigError
from tokenmill.objectives.base import Objective
from tokenmill.objectives.causal import Causal
from tokenmill.objectives.infilling.objective import BlankInfilling
from tokenmill.objectives.masked import MaskedLM
from tokenmill.objectives.spans import SpanCorruption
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
    packing: Literal["stream", "whole", "none"] = "stream"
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
    def predicts_next_tokens(self) -> bool:
        return isinstance(self.objective(self.seq_length), Causal | CausalStreams)

    @property
    def has_segments(self) -> bool:
        """Whether a row may hold several documents that must not see each other."""
        return self.packing == "whole" or self.isolate_documents

    @property
    def is_masked(self) -> bool:
        """Whether rows come with `segment_ids` or `sep`."""
        return self.has_segments or not isinstance(self.objective(self.seq_length), Causal)

    def objective(self, seq_length: int) -> Objective:
        return Causal(seq_length, packing=self.packing, isolate_documents=self.isolate_documents)


@kind("streams")
@dataclass(frozen=True, kw_only=True)
class StreamData(CorpusData):
    """Each row continues the last step's, for a model with memory."""

    def objective(self, seq_length: int) -> Objective:
        return CausalStreams(seq_length)


@kind("chats")
@dataclass(frozen=True, kw_only=True)
class ChatData(CorpusData):
    split: str = "95,5,0"
    shuffle_split: bool = True
    packing: Literal["stream", "whole", "none"] = "whole"
    drop_long: bool = True  # Leave out a conversation that is longer than a row. Else it is cut.

    def objective(self, seq_length: int) -> Objective:
        drops = self.drop_long and self.packing != "stream"
        return Causal(seq_length, self.packing, self.isolate_documents, drop_long=drops)


def _keys_of(name: str, objective: type, *left_out: str) -> Any:
    """A config of an objective's options, without the length."""
    return make_dataclass(
        name,
        [
            (each.name, field_types(objective)[each.name], field(default=each.default))
            for each in fields(objective)
            if each.name not in ("seq_length", *left_out)
        ],
        namespace={"__module__": __name__},
        frozen=True,
        kw_only=True,
    )


if TYPE_CHECKING:
    Blanks = Any
    Masking = Any
    Spans = Any
else:
    Blanks = _keys_of("Blanks", BlankInfilling, "encoder_decoder")
    Masking = _keys_of("Masking", MaskedLM)
    Spans = _keys_of("Spans", SpanCorruption, "sentinel_ids")


@kind("masked")
@dataclass(frozen=True, kw_only=True)
class MaskedData(CorpusData):
    masking: Masking = field(default_factory=Masking)

    def objective(self, seq_length: int) -> MaskedLM:
        return MaskedLM(seq_length, **asdict(self.masking))


@kind("spans")
@dataclass(frozen=True, kw_only=True)
class SpanData(CorpusData):
    """For an encoder-decoder: T5's `spans`, or GLM's `blanks`."""

    corruption: Literal["t5", "glm"] = "t5"
    spans: Spans = field(default_factory=Spans)
    blanks: Blanks = field(default_factory=Blanks)

    def __post_init__(self) -> None:
        super().__post_init__()
        idle = "blanks" if self.corruption == "t5" else "spans"
        if (options := getattr(self, idle)) != type(options)():
            raise ConfigError(
                f"data.{idle} has no effect with data.corruption={self.corruption}. Change one."
            )

    def objective(self, seq_length: int) -> Objective:
        if self.corruption == "glm":
            return BlankInfilling(seq_length, encoder_decoder=True, **asdict(self.blanks))
        return SpanCorruption(seq_length, **asdict(self.spans))

    def decoder_start(self, special_ids: Mapping[str, int]) -> int | None:
        """The id that each row of `decoder_input_ids` begins with."""
        if self.corruption == "glm":
            return special_ids["sop"]
        ids = self.spans.bos_id, *map(special_ids.get, ("bos", "cls")), self.spans.pad_id
        return next((each for each in ids if each is not None), special_ids.get("pad"))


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
