"""The `lm.*` experiments: a language model, trained on corpora."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.core.config import kind
from tokenmill.core.errors import ConfigError
from tokenmill.core.ranks import current_ranks
from tokenmill.corpus.corpus import Corpus
from tokenmill.decoding.conventions import text_format_of
from tokenmill.models.base import LanguageModelConfig
from tokenmill.models.devices import batches_ahead, find_device
from tokenmill.models.pieces import StoredTensor
from tokenmill.models.storage import is_built_in, without_weights
from tokenmill.tasks.corpus_data import CorpusData
from tokenmill.tasks.corpus_sets import CorpusSets
from tokenmill.tasks.initial_model import (
    inherited_config,
    initial_model,
    initial_weights,
    with_its_shape,
)
from tokenmill.tasks.token_prediction import PredictTokens, check_ids
from tokenmill.train.driver import TorchDriver
from tokenmill.train.experiment import Experiment, Job

_PROBED_DOCUMENTS = 20_000  # Of a bare pair, before the first step. Every batch is checked as well.
_PROBED_TOKENS = 4096  # Of each of those.


@kind("language")
@dataclass(frozen=True, kw_only=True)
class LanguageModeling(Experiment):
    data: CorpusData
    model: LanguageModelConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.model.max_positions or self.data.longest) < self.data.longest:
            key = "data.seq_length" if self.data.longest == self.data.seq_length else "the length"
            raise ConfigError(
                f"{key}={self.data.longest} is beyond model.max_positions="
                f"{self.model.max_positions}. Lower the first or raise the second."
            )

    def following(self, given: Collection[str]) -> LanguageModeling:
        if "model.init_from" not in given or self.model.init_from is None:
            return self
        return replace(self, model=with_its_shape(self.model, given))

    def resolved(self) -> tuple[LanguageModeling, CorpusSets]:
        """This config with every unset value filled in, and its corpora."""
        sets = CorpusSets(self.data, seed=self.seed, train=self.train)
        model_config = inherited_config(self.model, sets.tokenizer)
        vocab_size = vocab_size_for(model_config.vocab_size, sets)
        config = replace(
            self,
            model=model_config.resolved(vocab_size=vocab_size, seq_length=self.data.longest),
            train=sets.train.resolved(batch_size=self.data.batch_size),
        )
        return config, sets

    def _initial(self) -> tuple[Any, Iterable[tuple[str, StoredTensor]] | None]:
        """The model of a resolved config, and its weights if it is on the meta device: ranks that
        split the weights never hold them whole.
        """
        if current_ranks().size > 1 and self.parallel.splits_weights and is_built_in(self.model):
            return without_weights(self.model), initial_weights(self.model, self.seed)
        return initial_model(self.model, self.seed), None

    def _task(self, model: Any) -> PredictTokens:
        data = self.data
        return PredictTokens(model, str(data.train), length=data.seq_length, masked=data.is_masked)

    def prepare(self) -> Job:
        ahead = batches_ahead(find_device(self.train.device))
        config, sets = self.resolved()
        model, initial = config._initial()
        task, data = config._task(model), config.data
        if sets.tokenizer and data.predicts_next_tokens:
            task.count_bytes(sets.tokenizer)
        driver = TorchDriver(task, config, data.batch_sizes(), initial)
        batches = sets.batches(ahead if data.prefetch is None else data.prefetch, driver.share)
        count = len(sets.batch_spec.sources)
        tokens = sum(corpus.num_tokens for corpus in sets.corpora[:count])
        return Job(
            config=config,
            driver=driver,
            batches=batches,
            batch_spec=sets.batch_spec,
            skip_steps=data.skipped,
            eval_sets=sets.validation_sets(self.train.eval_batches),
            test_sets=sets.test_sets(self.train.eval_batches),
            set_weights=sets.weights,
            set_notes=sets.set_notes(self.train.eval_batches),
            warnings=sets.warnings,
            passes=sets.passes,
            decode_prompts=sets.prompts,
            fingerprints=sets.fingerprints(),
            tokenizer=sets.tokenizer,
            special_ids=sets.special_ids,
            text_format=text_format_of(sets.corpora[:count], self.model.init_from)
            if data.predicts_next_tokens
            else None,
            summary=f"{sum(p.numel() for p in model.parameters()):,} parameters on "
            f"{'a corpus' if count == 1 else f'{count:,} corpora'} of {tokens:,} tokens "
            f"({driver.description})",
        )


def vocab_size_for(given: int | None, sets: CorpusSets) -> int:
    needed = sets.tokenizer.vocab_size if sets.tokenizer else None
    size = given or needed
    if size is None:
        raise ConfigError(
            f"{sets.reference.path} is a bare Megatron pair, which records no vocabulary. "
            "Give its tokenizer's size: --set model.vocab_size=N"
        )
    if size < (needed or 0):
        raise ConfigError(
            f"model.vocab_size={size} is less than the vocabulary of {sets.reference.path}, "
            f"{needed}. Raise it, or leave it unset."
        )
    for corpus in sets.corpora:
        if corpus.vocab_size is None:
            _probe(corpus, size)
    return size


def _probe(corpus: Corpus, vocab_size: int) -> None:
    for document in range(0, len(corpus), len(corpus) // _PROBED_DOCUMENTS + 1):
        ids = corpus[document][:_PROBED_TOKENS]
        place = f"document {document} of {corpus.path}"
        check_ids(int(ids.min(initial=0)), int(ids.max(initial=0)), vocab_size, place)
