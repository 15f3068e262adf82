"""The `lm.*` experiments: a language model, trained on a corpus."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tokenmill.core.errors import ConfigError
from tokenmill.corpus.corpus import Corpus
from tokenmill.models.base import LanguageModelConfig
from tokenmill.train.corpus_data import CorpusData
from tokenmill.train.experiment import Experiment, Job
from tokenmill.train.hardware import CPU, keyed_randomness
from tokenmill.train.token_tasks import PredictTokens, check_ids
from tokenmill.train.torch_driver import TorchDriver

_PROBED_DOCUMENTS = 20_000  # Of a bare pair, before the first step. Every batch is checked as well.
_PROBED_TOKENS = 4096  # Of each of those.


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
        sources = self.data.sources()
        vocab_size = max(self._vocab_size(source.corpus) for source in sources)
        config = replace(
            self,
            model=self.model.resolved(vocab_size=vocab_size, seq_length=self.data.seq_length),
            train=self.train.resolved(batch_size=self.data.batch_size),
        )
        feed = self.data.feed(sources, self.seed)
        batches = feed.loader([source.train for source in sources], backend="torch")
        eval_sets = self.data.validation_sets(sources, self.train.eval_batches)
        with keyed_randomness(CPU, self.seed, "weights"):
            model = config.model.build()
        driver = TorchDriver(PredictTokens(model, str(self.data.train)), config.train, self.seed)
        known = next((s.corpus for s in sources if s.corpus.vocab_size), sources[0].corpus)
        tokens = sum(source.train.num_tokens for source in sources)
        corpora = "a corpus" if len(sources) == 1 else f"{len(sources):,} corpora"
        return Job(
            config=config,
            driver=driver,
            batches=batches,
            feed=feed,
            eval_sets=eval_sets,
            fingerprints={"data.train": feed.content()},
            tokenizer=known.tokenizer,
            special_ids=known.special_ids,
            summary=f"{sum(p.numel() for p in model.parameters()):,} parameters on {corpora} of "
            f"{tokens:,} tokens ({driver.device.type}, {driver.precision})",
        )

    def _vocab_size(self, corpus: Corpus) -> int:
        size = self.model.vocab_size or corpus.vocab_size
        if size is None:
            raise ConfigError(
                f"{corpus.path} is a bare Megatron pair, which records no vocabulary. "
                "Give its tokenizer's size: --set model.vocab_size=N"
            )
        if corpus.vocab_size is None:
            for document in range(0, len(corpus), len(corpus) // _PROBED_DOCUMENTS + 1):
                ids = corpus[document][:_PROBED_TOKENS]
                place = f"document {document} of {corpus.path}"
                check_ids(int(ids.min(initial=0)), int(ids.max(initial=0)), size, place)
        elif size < corpus.vocab_size:
            raise ConfigError(
                f"model.vocab_size={size} is less than the vocabulary of {corpus.path}, "
                f"{corpus.vocab_size}. Raise it, or leave it unset."
            )
        return size
