import json

import pytest
from support import GOLDEN

from tokenmill.core.errors import ConfigError
from tokenmill.train.optimizer import LossScale
from tokenmill.train.schedules import learning_rate
from tokenmill.train.settings import TrainConfig

GLM = json.loads((GOLDEN / "glm" / "optimization.json").read_text())


@pytest.mark.parametrize("case", GLM["learning_rates"])
def test_the_rates_are_glms(case):
    config = TrainConfig(
        steps=200,
        lr=case["peak"],
        schedule=case["style"],
        decay_steps=case["decay_iters"],
        warmup_ratio=case["warmup"],
        min_lr_ratio=case["decay_ratio"],
    ).resolved(batch_size=1)
    assert [learning_rate(config, t) for t in case["t"]] == pytest.approx(case["lr"], rel=1e-12)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "cosine"}, [0.5, 1, 0.8682, 0.55, 0.2318, 0.1]),
        ({"schedule": "linear"}, [0.5, 1, 0.775, 0.55, 0.325, 0.1]),
        ({"schedule": "linear", "decay_steps": 4}, [0.5, 1, 0.55, 0.1, 0.1, 0.1]),
        ({"schedule": "constant"}, [0.5, 1, 1, 1, 1, 1]),
        ({"schedule": "wsd"}, [0.5, 1, 1, 1, 0.85, 0.1]),
        ({"schedule": "rsqrt"}, [0.5, 1, 0.8165, 0.7071, 0.6325, 0.5774]),
        (
            {"schedule": "exponential", "decay_start": 3, "decay_steps": 5},
            [0.5, 1, 1, 0.3162, 0.1, 0.1],
        ),
        (
            {"schedule": "piecewise", "lr_boundaries": (4, 6), "lr_factors": (0.5, 0.2)},
            [0.5, 1, 1, 0.5, 0.5, 0.2],
        ),
    ],
)
def test_the_rate_warms_up_and_decays(settings, rates):
    config = TrainConfig(steps=6, lr=1.0, warmup_steps=2, **settings)
    assert [learning_rate(config, step) for step in range(1, 7)] == pytest.approx(rates, abs=1e-4)


def test_the_loss_scale_is_glms():
    case = GLM["loss_scale"]
    config = TrainConfig(
        steps=1,
        loss_scale_window=case["window"],
        min_loss_scale=case["min_scale"],
        loss_scale_hysteresis=case["hysteresis"],
    )
    state = LossScale(scale=case["initial"])
    scales = [(state := state.after(bool(x), config)).scale for x in case["overflow"]]
    assert scales == case["scale_after"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schedule": "piecewise"}, "go together"),
        ({"lr_boundaries": (3, 2), "lr_factors": (1, 1)}, "rising"),
        ({"lr_boundaries": (3,)}, "one of 0 or more for each"),
        ({"schedule": "exponential", "min_lr_ratio": 0}, "never reaches 0"),
        ({"freeze": "("}, "regular expression"),
        ({"early_stop_steps": 5, "eval_every": 0}, "needs evaluations"),
    ],
)
def test_settings_that_make_no_sense_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        TrainConfig(steps=6, **settings)
