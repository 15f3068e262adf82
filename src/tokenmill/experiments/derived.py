"""The values that follow from a config's others, as far as they are known without its data."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tokenmill.core.config import diff
from tokenmill.models.hf import HFConfig
from tokenmill.tasks.classification import ImageClassification
from tokenmill.tasks.language import LanguageModeling
from tokenmill.tasks.multitask import MultiTask
from tokenmill.train.experiment import Experiment


def derived_values(config: Experiment) -> dict[str, Any]:
    # What differs between two vocabularies depends on the corpus.
    first, second = (diff(config, _resolved(config, size)) for size in (2**20, 2**21))
    return {
        key: pair[1]
        for key, pair in first.items()
        if second.get(key) == pair and not key.endswith(".seed")
    }


def _resolved(config: Experiment, vocab_size: int) -> Experiment:
    if isinstance(config, MultiTask):
        tasks = {name: _resolved(task, vocab_size) for name, task in config.inherited().items()}
        return replace(config, tasks=tasks)
    if isinstance(config, LanguageModeling) and not isinstance(config.model, HFConfig):
        model = config.model.resolved(vocab_size=vocab_size, seq_length=config.data.longest)
        config = replace(config, model=model)
    if isinstance(config, LanguageModeling | ImageClassification) and config.train.steps:
        config = replace(config, train=config.train.resolved(batch_size=config.data.batch_size))
    return config
