import pytest
import torch

from tokenmill.core.config import from_data, to_data
from tokenmill.core.errors import ConfigError
from tokenmill.core.overrides import override
from tokenmill.experiments.registry import experiment, experiment_names, get_experiment


@pytest.mark.parametrize("name", experiment_names())
def test_every_experiment_builds_and_survives_json(name):
    config = get_experiment(name)
    assert from_data(type(config), to_data(config)) == config
    with torch.device("meta"):
        model = config.model.resolved(vocab_size=99, seq_length=config.data.seq_length).build()
    assert len(model.output_weight) == 99


def test_derived_values_follow_overrides_unless_set():
    config = override(get_experiment("lm.gpt.Tiny"), {"model.hidden": 64, "train.steps": 200})
    assert config.model.resolved(vocab_size=9, seq_length=7).inner == 256
    assert config.train.resolved(batch_size=4).warmup_steps == 10
    config = override(config, {"model.inner": 8, "train.warmup_steps": 0})
    assert config.model.resolved(vocab_size=9, seq_length=7).inner == 8
    assert config.train.resolved(batch_size=4).warmup_steps == 0


def test_unknown_and_duplicate_names_are_refused():
    with pytest.raises(ConfigError, match=r"Did you mean lm\.gpt\.Tiny"):
        get_experiment("lm.gpt.tiny")
    with pytest.raises(ConfigError, match="already"):
        experiment("lm.gpt.Tiny")(lambda: None)
