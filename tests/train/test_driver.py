import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from tokenmill.core.errors import DataError
from tokenmill.models.gpt import GPTConfig
from tokenmill.train.settings import TrainConfig
from tokenmill.train.token_tasks import PredictTokens
from tokenmill.train.torch_driver import TorchDriver


def build(dropout=0.0):
    torch.manual_seed(0)
    config = GPTConfig(layers=1, hidden=16, heads=2, dropout=dropout)
    return config.resolved(vocab_size=40, seq_length=30).build()


def driver_of(model, **settings):
    config = TrainConfig(steps=9, precision="fp32", **settings)
    return TorchDriver(PredictTokens(model, "web"), config, seed=0)


@pytest.fixture
def batch():
    """Two rows, with 3 and 30 targets."""
    ids = torch.randint(40, (2, 31), generator=torch.Generator().manual_seed(1))
    positions = torch.arange(30).expand(2, 30)
    mask = (positions < torch.tensor([[3], [30]])).float()
    return {
        "input_ids": ids[:, :-1],
        "targets": ids[:, 1:],
        "position_ids": positions,
        "loss_mask": mask,
    }


@pytest.mark.parametrize("micro_batch_size", [1, 2])
def test_steps_equal_a_plain_loop_over_all_33_targets(batch, micro_batch_size):
    model, twin = build(), build()
    driver = driver_of(model, micro_batch_size=micro_batch_size, clip_norm=0.5, epsilon=1e-5)
    groups = [
        {"params": [p], "weight_decay": 0.1 if p.ndim == 2 else 0.0} for p in twin.parameters()
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-5)
    labels = batch["targets"].masked_fill(batch["loss_mask"] == 0, -100)
    for step in (1, 2, 3):
        optimizer.zero_grad()
        loss = functional.cross_entropy(twin(batch["input_ids"]).transpose(1, 2), labels)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5).item()
        optimizer.step()
        total, weight = driver.evaluate(batch)["loss"]
        assert (total / 33, weight) == pytest.approx((loss.item(), 33), rel=1e-5)
        update = driver.train_step(batch, step, 0.01)
        assert norm > 0.5
        assert update.metrics == pytest.approx({"loss": loss.item(), "grad_norm": norm}, rel=1e-5)
        assert update.counts == {"tokens": 33}
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            torch.testing.assert_close((ours, ours.grad), (theirs, theirs.grad))


def test_dropout_depends_on_the_step_alone(batch):
    driver = driver_of(build(dropout=0.5))
    state = torch.get_rng_state()
    losses = [driver.train_step(batch, step, 0.0).metrics["loss"] for step in (1, 2, 1)]
    assert losses[0] == losses[2] != losses[1]
    assert torch.equal(torch.get_rng_state(), state)
    assert driver.evaluate(batch) == driver.evaluate(batch)


def test_an_id_beyond_the_vocabulary_is_caught_in_any_batch(batch):
    batch["targets"][1, -1] = 40
    with pytest.raises(DataError, match=r"web holds the id 40.*model\.vocab_size"):
        driver_of(build()).train_step(batch, 1, 0.01)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("cosine", [0.5, 1, 0.8682, 0.55, 0.2318, 0.1]),
        ("linear", [0.5, 1, 0.775, 0.55, 0.325, 0.1]),
        ("constant", [0.5, 1, 1, 1, 1, 1]),
    ],
)
def test_the_rate_warms_up_and_decays(schedule, rates):
    config = TrainConfig(steps=6, lr=1.0, warmup_steps=2, schedule=schedule)
    assert [config.lr_at(step) for step in range(1, 7)] == pytest.approx(rates, abs=1e-4)


def test_the_loop_and_its_hooks_import_no_framework():
    code = "import sys, tokenmill.train.run; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
