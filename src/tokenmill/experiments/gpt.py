"""The built-in GPT experiments."""

from tokenmill.experiments.registry import experiment
from tokenmill.models.gpt import GPTConfig
from tokenmill.train.corpus_data import CorpusData
from tokenmill.train.language import LanguageModeling
from tokenmill.train.settings import TrainConfig


@experiment("lm.gpt.Tiny")
def tiny() -> LanguageModeling:
    """A GPT that visibly learns within a minute on two CPU cores, given a small vocabulary."""
    return LanguageModeling(
        data=CorpusData(seq_length=128, batch_size=8),
        model=GPTConfig(layers=2, hidden=128, heads=4),
        train=TrainConfig(steps=500, lr=2e-3, log_every=25, eval_every=100, checkpoint_every=100),
    )
