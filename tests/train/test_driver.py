import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.experiments.registry import get_experiment
from tokenmill.models.gpt import GPTConfig
from tokenmill.tasks.token_prediction import PredictTokens
from tokenmill.train.driver import TorchDriver
from tokenmill.train.settings import TrainConfig


def build(dropout=0.0):
    torch.manual_seed(0)
    config = GPTConfig(layers=1, hidden=16, heads=2, dropout=dropout)
    return config.resolved(vocab_size=40, seq_length=30).build()


def driver_of(model, **settings):
    config = TrainConfig(**{"steps": 9, "precision": "fp32", **settings})
    return TorchDriver(
        PredictTokens(model, "web"), replace(get_experiment("lm.gpt.Tiny"), train=config)
    )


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
        assert update.counts == {"tokens": 60}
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


def weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def test_sgd_follows_the_loss_with_its_penalties(batch):
    model, twin = build(), build()
    driver = driver_of(model, optimizer="sgd", l1=0.01, l2=0.3, clip_norm=None)
    labels = batch["targets"].masked_fill(batch["loss_mask"] == 0, -100)
    loss = functional.cross_entropy(twin(batch["input_ids"]).transpose(1, 2), labels)
    matrices = [weight for weight in twin.parameters() if weight.ndim == 2]
    penalty = sum(0.01 * w.abs().sum() + 0.15 * w.square().sum() for w in matrices)
    (loss + penalty).backward()
    assert driver.train_step(batch, 1, 0.5).metrics["penalty"] == pytest.approx(penalty.item())
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs - 0.5 * theirs.grad)


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "adafactor", "sgd"])
def test_each_optimizer_learns_and_resumes_exactly(batch, tmp_path, optimizer):
    first, second = (driver_of(build(), optimizer=optimizer) for _ in range(2))
    start = [first.train_step(batch, step, 0.02).metrics["loss"] for step in (1, 2)]
    first.save(tmp_path)
    second.load(tmp_path)
    ends = [[d.train_step(batch, n, 0.02).metrics["loss"] for n in (3, 4)] for d in (first, second)]
    assert ends[0] == pytest.approx(ends[1], rel=1e-6) and ends[0][1] < start[0]
    other = driver_of(build(), optimizer="adamw" if optimizer == "sgd" else "sgd")
    other.load(tmp_path)
    assert other.train_step(batch, 3, 0.02).metrics["loss"] == pytest.approx(ends[0][0])


def test_only_the_chosen_weights_move(batch):
    model = build()
    before = weights(model)
    driver_of(model, train_only=r"\.0\.", freeze="bias").train_step(batch, 1, 0.01)
    moved = {name for name, weight in weights(model).items() if not weight.equal(before[name])}
    assert moved == {name for name in before if ".0." in name and "bias" not in name} != set()
    with pytest.raises(ConfigError, match="finds no weight"):
        driver_of(model, freeze="nothing")


def test_an_update_that_is_not_finite_leaves_the_weights_alone(batch):
    model = build()
    driver, before = driver_of(model), weights(model)
    update = driver.train_step({**batch, "loss_mask": batch["loss_mask"] * 1e38}, 1, 0.01)
    assert update.metrics["skipped"] == 1
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)
    assert "grad_norm" in driver.train_step(batch, 2, 0.01).metrics


@pytest.mark.parametrize("settings", [{}, {"optimizer": "sgd", "l2": 0.1}, {"precision": "fp16"}])
def test_a_step_without_targets_moves_nothing(batch, tmp_path, settings):
    config = TrainConfig(**{"steps": 9, "precision": "fp32", "loss_scale": 8.0, **settings})
    experiment = get_experiment("lm.gpt.Tiny", {"theta.ema_decay": 0.9})
    driver = TorchDriver(PredictTokens(build(), "web"), replace(experiment, train=config))

    def saved():
        driver.save(tmp_path)
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    driver.train_step(batch, 1, 0.01)
    before = saved()
    metrics = driver.train_step({**batch, "loss_mask": batch["loss_mask"] * 0}, 2, 0.01).metrics
    assert metrics == pytest.approx({"loss": math.nan, "skipped": 1, "no_targets": 1}, nan_ok=True)
    assert saved() == before


def test_fp16_lowers_its_scale_until_gradients_fit_and_a_resume_keeps_it(batch, tmp_path):
    first, second = (driver_of(build(), precision="fp16", loss_scale=2.0**24) for _ in range(2))
    steps = [first.train_step(batch, step, 0.0).metrics for step in range(1, 14)]
    assert steps[0]["overflow"] == 1 and steps[-1]["loss_scale"] < 2**24
    exact = driver_of(build()).train_step(batch, 1, 0.0).metrics["grad_norm"]
    assert steps[-1]["grad_norm"] == pytest.approx(exact, rel=0.01)
    first.save(tmp_path)
    second.load(tmp_path)
    assert second.train_step(batch, 14, 0.0).metrics["loss_scale"] == steps[-1]["loss_scale"]


def test_activation_checkpointing_keeps_less_and_changes_nothing(batch):
    models, kept = [build(dropout=0.2), build(dropout=0.2)], [[], []]
    for model, saved, on in zip(models, kept, (False, True), strict=True):

        def keep(tensor, saved=saved):
            saved.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            driver_of(model, activation_checkpointing=on).train_step(batch, 1, 0.01)
    assert sum(kept[1]) < sum(kept[0]) / 2
    torch.testing.assert_close(*([w.grad for w in model.parameters()] for model in models))


def test_the_loop_and_its_hooks_import_no_framework():
    code = "import sys, tokenmill.train.run; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
