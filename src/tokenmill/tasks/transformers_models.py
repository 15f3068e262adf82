"""The `lm.hf.*` and `tune.chat.*` experiments: a model of transformers, trained on corpora."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenmill.core.config import kind
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.ranks import current_ranks
from tokenmill.models.devices import CPU, batches_ahead, find_device, keyed_randomness, upload
from tokenmill.models.hf import HFConfig, HFModel, with_lora_resolved
from tokenmill.models.hf_files import EXPERIMENTS, has_weights, weights_hash
from tokenmill.models.pretrained import Pretrained, find_pretrained
from tokenmill.records.bert import BertExamples
from tokenmill.tasks.corpus_data import ChatData, MaskedData, SpanData
from tokenmill.tasks.corpus_sets import CorpusSets
from tokenmill.tasks.language import LanguageModeling, vocab_size_for
from tokenmill.tasks.shuffled import ShuffledBatches, in_order
from tokenmill.tasks.token_prediction import PredictTokens
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.commands import CommandTokenizer
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.train.driver import TorchDriver
from tokenmill.train.experiment import Job
from tokenmill.train.loop import Batch
from tokenmill.train.task_module import Metrics

_log = logging.getLogger(__name__)
_FEW_STEPS = 20
_ARGUMENTS = ("attention_mask", "token_type_ids", "decoder_input_ids")


class PredictWithTransformers(PredictTokens):
    model: HFModel

    def counts(self, batch: Batch) -> dict[str, float]:
        if "attention_mask" not in batch:
            return super().counts(batch)
        written = batch["loss_mask"].count_nonzero() if "decoder_input_ids" in batch else 0
        return {"tokens": int(batch["attention_mask"].sum() + written)}

    def flops(self, batch: Batch) -> None:
        """Not known: a model may use each weight for only some of the tokens."""

    def to_device(self, micro_batch: Batch, rows: range, device: torch.device) -> Batch:
        more = {key: upload(micro_batch[key], device) for key in _ARGUMENTS if key in micro_batch}
        return {**super().to_device(micro_batch, rows, device), **more}

    def hidden_states(self, batch: Batch) -> Tensor:
        if "attention_mask" not in batch:
            return super().hidden_states(batch)
        keys = ("input_ids", *_ARGUMENTS)
        return self.model.states_of(**{key: batch[key] for key in keys if key in batch})

    def forward(self, batch: Batch) -> Metrics:
        metrics = super().forward(batch)
        side, self.model.side_loss = self.model.side_loss, None
        if side is not None and self.training:
            loss, weight = metrics["loss"]
            metrics["loss"] = loss + side * weight, weight
        return metrics


@kind("transformers")
@dataclass(frozen=True, kw_only=True)
class TransformersModeling(LanguageModeling):
    model: HFConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.parallel.tensor > 1:
            raise ConfigError(
                "parallel.tensor splits only tokenmill's own families. Use parallel.shard=true."
            )
        if self.model.lora and self.model.from_scratch:
            raise ConfigError("model.lora needs trained weights. Unset model.from_scratch.")
        if self.model.task != (task := self._task_of_data()):
            raise ConfigError(
                f"model.task is {self.model.task}, and this experiment's batches are for a {task} "
                f"model. Use {EXPERIMENTS[self.model.task]}."
            )

    def _task_of_data(self) -> str:
        if isinstance(self.data, SpanData):
            return "seq2seq"
        return "masked" if isinstance(self.data, MaskedData) else "causal"

    def following(self, given: Collection[str]) -> TransformersModeling:
        """What followed from another model no longer holds."""
        if "model.init_from" not in given:
            return self
        return replace(
            self, model=replace(self.model, architecture=None, base=None, base_hash=None)
        )

    def resolved(self) -> tuple[TransformersModeling, CorpusSets]:
        model, data = self.with_architecture(), self.data
        if isinstance(data, SpanData) and data.spans.bos_id is None and data.corruption == "t5":
            data = replace(data, spans=replace(data.spans, bos_id=model.decoder_start_id))
        sets = CorpusSets(data, seed=self.seed, train=self.train)
        if isinstance(data, ChatData):
            _require_conversations(sets, data)
        if isinstance(data, SpanData):
            model = replace(model, decoder_start_id=data.decoder_start(sets.special_ids))
        model = self._with_vocabulary(model, sets)
        train = sets.train.resolved(batch_size=data.batch_size)
        return replace(self, model=model, data=data, train=train), sets

    def _source(self) -> Pretrained | None:
        """None for a run that is rebuilt: its checkpoint has the weights."""
        name = self.model.init_from
        return find_pretrained(name, weights=not self.model.from_scratch) if name else None

    def with_architecture(self) -> HFConfig:
        own, name = self.model, self.model.init_from
        if (found := self._source()) is None:
            if own.architecture is None:
                raise ConfigError(
                    "model.init_from is not set. Name a transformers model: "
                    "--set model.init_from=NAME_OR_FOLDER"
                )
            return own
        theirs = found.transformers_config()
        if theirs.task != own.task:
            raise ConfigError(
                f"model.init_from={name} is a {theirs.task} model, and this experiment trains a "
                f"{own.task} one. Use {EXPERIMENTS[theirs.task]}."
            )
        is_folder = os.path.exists(os.path.expanduser(str(name)))
        only_config = found.layout == "hub" and is_folder and not has_weights(found.path)
        own = replace(
            own,
            architecture=theirs.architecture,
            decoding=theirs.decoding,
            decoder_start_id=theirs.decoder_start_id,
            max_positions=own.max_positions or theirs.max_positions or self.data.longest,
            from_scratch=own.from_scratch or only_config,
        )
        if own.lora is None:
            return own
        if found.layout != "hub" or only_config:
            raise ConfigError(
                f"LoRA keeps no copy of the weights that it starts from, so model.init_from must "
                f"be a model that stays. Make one of a run with `tokenmill export {name}`."
            )
        base, revision = (str(found.path.resolve()), None) if is_folder else (name, found.path.name)
        return replace(own, base=base, base_revision=revision, base_hash=weights_hash(found.path))

    def _with_vocabulary(self, config: HFConfig, sets: CorpusSets) -> HFConfig:
        """A model keeps its rows, and gains those of new tokens."""
        if (found := self._source()) is None:
            return config
        rows, ours = found.transformers_config().vocab_size or 0, sets.tokenizer
        theirs = None if config.from_scratch else found.tokenizer()
        if config.vocab_size and config.vocab_size < rows and not config.from_scratch:
            raise ConfigError(
                f"model.vocab_size={config.vocab_size} would cut off some of the model's {rows} "
                "tokens. Leave it unset."
            )
        if ours and theirs and not _extends(ours, theirs):
            raise ConfigError(
                f"model.init_from={config.init_from} has another tokenizer than the corpus, so "
                f"their ids mean different things. Build the corpus with --tokenizer "
                f"{config.init_from}."
            )
        needed = ours.vocab_size if ours else 0
        if needed > rows and not (theirs or config.from_scratch or config.vocab_size):
            raise ConfigError(
                f"the corpus's tokenizer has {needed} tokens, and {config.init_from} has {rows} "
                f"and no tokenizer to compare with. If it only adds some, set model.vocab_size."
            )
        if needed > rows and config.lora and config.lora.embeddings is False:
            raise ConfigError(
                f"the model gains {needed - rows} tokens, which model.lora.embeddings=false would "
                "leave untrained. Unset it."
            )
        return replace(
            config,
            vocab_size=vocab_size_for(config.vocab_size or max(rows, needed), sets),
            lora=with_lora_resolved(
                config.lora,
                has_new_tokens=needed > min(theirs.vocab_size if theirs else rows, rows),
            ),
        )

    def _initial(self) -> tuple[HFModel, None]:
        config = self.model
        with keyed_randomness(CPU, self.seed, "weights"):
            if config.lora or config.from_scratch or (found := self._source()) is None:
                model = config.build()
            else:
                model = HFModel(config, found.transformers_model(whole=False))
        if config.from_scratch and config.init_from and current_ranks().is_main:
            _log.info("Only the config of %s is used: the weights are drawn.", config.init_from)
        name = type(model.inner).__name__
        if (model.position_limit or self.data.longest) < self.data.longest:
            raise ConfigError(
                f"data.seq_length={self.data.longest} is beyond the {model.position_limit} "
                f"positions of this {name}. Lower it."
            )
        if config.task == "causal" and self.data.has_segments and not model.keeps_documents_apart:
            raise ConfigError(
                f"a {name} cannot keep packed documents apart. Set data.packing=none for one in "
                "each row, and leave data.isolate_documents unset."
            )
        return model, None

    def _task(self, model: Any) -> PredictTokens:
        return PredictWithTransformers(model, str(self.data.train))

    def prepare(self) -> Job:
        job = self._on_records() if self.reads_records else super().prepare()
        if self.train.epochs is None or (steps := job.config.train.last_step) >= _FEW_STEPS:
            return job
        warning = (
            f"the data fills only {steps} steps, which will change the model little. For more, "
            "lower data.batch_size or data.seq_length, or raise train.epochs."
        )
        return replace(job, warnings=lambda: [*job.warnings(), warning])

    @property
    def reads_records(self) -> bool:
        return isinstance(self.data, MaskedData) and str(self.data.train).startswith("tfrecord")

    def _on_records(self) -> Job:
        """BERT's ready-masked examples."""
        data, found = self.data, self._source()
        sets = {key: BertExamples([pattern]) for key, pattern in data.mixtures().items()}
        train = self.train.in_steps(lambda: len(sets["train"]) / data.batch_size)
        config = replace(
            self,
            data=replace(data, seq_length=max(each.width for each in sets.values())),
            train=train.resolved(batch_size=data.batch_size),
        )
        config = replace(config, model=config.with_architecture())
        model, _ = config._initial()
        driver = TorchDriver(config._task(model), config, [data.batch_size])
        ahead, rows = batches_ahead(find_device(train.device)), data.eval_batch_size
        fixed = {
            key: partial(in_order, each, rows or data.batch_size, train.eval_batches)
            for key, each in sets.items()
        }
        return Job(
            config=config,
            driver=driver,
            batches=ShuffledBatches(sets["train"], data.batch_size, self.seed, ahead),
            skip_steps=data.skipped,
            eval_sets={"valid": fixed["valid"]} if "valid" in sets else {},
            test_sets={"test": fixed["test"]} if "test" in sets else {},
            fingerprints={f"data.{key}": each.fingerprint for key, each in sets.items()},
            tokenizer=found.tokenizer() if found else None,
            summary=f"{sum(p.numel() for p in model.parameters()):,} parameters on "
            f"{len(sets['train']):,} records ({driver.description})",
        )


def _require_conversations(sets: CorpusSets, data: ChatData) -> None:
    for corpus in sets.corpora:
        if not corpus.store.has_mask:
            raise DataError(
                f"{corpus.name} holds no conversations. Build it with `tokenmill preprocess "
                "--chat`, or train on plain text with lm.hf.Causal."
            )
        if data.drop_long and (shortest := corpus.describe()["lengths"]["min"]) > data.seq_length:
            raise ConfigError(
                f"all {len(corpus):,} conversations of {corpus.name} are longer than "
                f"data.seq_length={data.seq_length}. Raise it: the shortest has {shortest:,}."
            )


def _extends(ours: Tokenizer, theirs: Tokenizer) -> bool:
    """Whether every id of `theirs` means the same in `ours`, which may have more."""
    ours, theirs = (x.inner if isinstance(x, CommandTokenizer) else x for x in (ours, theirs))
    if ours.fingerprint == theirs.fingerprint or not isinstance(theirs, HuggingFaceTokenizer):
        return ours.fingerprint == theirs.fingerprint
    tokens = theirs.vocab | {token["content"]: token["id"] for token in theirs.added}
    return all(ours.token_to_id(token) == number for token, number in tokens.items())
