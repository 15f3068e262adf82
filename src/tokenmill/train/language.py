"""The `lm.*` experiments: a language model, trained on a corpus."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tokenmill.core.config import require_counts
from tokenmill.core.errors import ConfigError
from tokenmill.corpus.corpus import Corpus
from tokenmill.data.loader import Loader
from tokenmill.models.base import LanguageModelConfig
from tokenmill.objectives.causal import Causal
from tokenmill.train.experiment import Experiment, Job
from tokenmill.train.hardware import CPU, keyed_randomness
from tokenmill.train.loop import Batch
from tokenmill.train.tasks import PredictTokens, check_ids
from tokenmill.train.torch_driver import TorchDriver

_PROBED_DOCUMENTS = 20_000  # Of a bare pair, before the first step. Every batch is checked as well.
_PROBED_TOKENS = 4096  # Of each of those.


@dataclass(frozen=True, kw_only=True)
class CorpusData:
    train: str | None = None  # The corpus: its path without ".bin".
    split: str = "949,50,1"  # Weights of the training, validation and test documents.
    seq_length: int
    batch_size: int  # Rows per optimizer step.

    def __post_init__(self) -> None:
        require_counts(self, "data", "seq_length", "batch_size")

    def loader(self, corpus: Corpus, *, seed: int, epochs: int | None = None) -> Loader:
        return Loader(
            corpus,
            Causal(self.seq_length),
            batch_size=self.batch_size,
            seed=seed,
            rank=0,
            world_size=1,
            backend="torch",
            epochs=epochs,
        )


@dataclass(frozen=True, kw_only=True)
class LanguageModeling(Experiment):
    data: CorpusData
    model: LanguageModelConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.model.max_positions or self.data.seq_length) < self.data.seq_length:
            raise ConfigError(
                f"data.seq_length={self.data.seq_length} is beyond model.max_positions="
                f"{self.model.max_positions}. Lower the first or raise the second."
            )

    def prepare(self) -> Job:
        if not self.data.train:
            raise ConfigError("data.train is not set. Name a corpus: --set data.train=CORPUS")
        corpus = Corpus(self.data.train)
        train, valid, _ = corpus.split(self.data.split, allow_empty=("test",))
        if train is None:
            raise ConfigError(
                f"data.split={self.data.split} leaves nothing to train on. Raise its first weight."
            )
        vocab_size = self._vocab_size(corpus)
        config = replace(
            self,
            model=self.model.resolved(vocab_size=vocab_size, seq_length=self.data.seq_length),
            train=self.train.resolved(batch_size=self.data.batch_size),
        )
        batches = self.data.loader(train, seed=self.seed)
        eval_sets = {} if valid is None else {"valid": self._fixed_set(valid)}
        with keyed_randomness(CPU, self.seed, "weights"):
            model = config.model.build()
        driver = TorchDriver(PredictTokens(model, self.data.train), config.train, self.seed)
        return Job(
            config=config,
            driver=driver,
            batches=batches,
            eval_sets=eval_sets,
            fingerprints={"data.train": corpus.fingerprint},
            tokenizer=corpus.tokenizer,
            special_ids=corpus.special_ids,
            summary=f"{sum(p.numel() for p in model.parameters()):,} parameters on a corpus of "
            f"{train.num_tokens:,} tokens ({driver.device.type}, {driver.precision})",
        )

    def _fixed_set(self, corpus: Corpus) -> Callable[[], Iterable[Batch]]:
        # The seed is fixed too, so that runs of different seeds are scored on the same samples.
        loader = self.data.loader(corpus, seed=0, epochs=1)
        available = math.ceil(loader.samples_per_epoch / self.data.batch_size)
        steps = range(1, min(available, self.train.eval_batches) + 1)
        return lambda: map(loader.batch_at, steps)

    def _vocab_size(self, corpus: Corpus) -> int:
        size = self.model.vocab_size or corpus.vocab_size
        if size is None:
            raise ConfigError(
                f"{self.data.train} is a bare Megatron pair, which records no vocabulary. "
                "Give its tokenizer's size: --set model.vocab_size=N"
            )
        if corpus.vocab_size is None:
            for document in range(0, len(corpus), len(corpus) // _PROBED_DOCUMENTS + 1):
                ids = corpus[document][:_PROBED_TOKENS]
                place = f"document {document} of {self.data.train}"
                check_ids(int(ids.min(initial=0)), int(ids.max(initial=0)), size, place)
        elif size < corpus.vocab_size:
            raise ConfigError(
                f"model.vocab_size={size} is less than the vocabulary of {self.data.train}, "
                f"{corpus.vocab_size}. Raise it, or leave it unset."
            )
        return size
