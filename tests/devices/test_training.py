"""Every kind of run gives the CPU's results on an accelerator."""

import shutil
from pathlib import Path

import pytest
import torch
from devices.experiments import CASES, config, numbers, train
from safetensors.torch import load_file

import tokenmill as tm


def weights(folder):
    exported = tm.load_model(tm.export(folder, f"{folder}-export"))
    return torch.cat([weight.flatten() for weight in exported.state_dict().values()])


@pytest.mark.parametrize("case", CASES)
def test_a_run_trains_resumes_is_scored_and_exports_as_on_the_cpu(case, corpora, device, close):
    if case == "lstm" and device.type == "twin":
        pytest.skip("the stand-in has no LSTM")
    expected = train(case, corpora, "host", train__device="cpu")
    assert train(case, corpora, "there") == close(expected)
    for folder, where in ("host", device), ("there", device), ("there", "cpu"):
        shutil.rmtree(f"{folder}/checkpoints/step-00000004")
        assert train(case, corpora, folder, train__device=str(where)) == close(expected)
        if folder == "host":
            continue
        shutil.rmtree("there/eval", ignore_errors=True)
        scores = tm.evaluate_run("there", device=str(device))[0].scores
        assert scores["valid"]["loss"] == close(expected[4, "valid", "loss"])
    train(case, corpora, "plain", train__device="cpu")
    found, wanted = weights("host"), weights("plain")
    assert (found - wanted).norm() / wanted.norm() == close(0)


@pytest.mark.parametrize("case", ["gpt", "llama-packed", "xl", "glm", "tasks", "images", "own"])
def test_the_weights_gradients_and_optimizer_lie_on_the_device(case, corpora, device):
    job = config(case, corpora).prepare()
    assert f"({device}" in job.summary
    job.driver.train_step(next(iter(job.batches)), 1, 0.01)
    drivers = getattr(job.driver, "drivers", {"": job.driver}).values()
    tensors = [weight for driver in drivers for weight in driver.task.parameters()]
    tensors += [weight.grad for weight in tensors if weight.grad is not None]
    tensors += [state["exp_avg"] for each in drivers for state in each.optimizer.state.values()]
    assert {tensor.device for tensor in tensors} == {device}


def test_placed_weights_stay_on_their_device_and_train_as_the_others(corpora, device, close):
    placed = {"placement__by_name": ["^tokens=cpu"], "theta__ema_decay": 0.9}
    job = config("gpt", corpora, **placed).prepare()
    job.driver.train_step(next(iter(job.batches)), 1, 0.01)
    model, state = job.driver.task.model, job.driver.optimizer.state
    for weight, home in (model.tokens.weight, "cpu"), (model.positions.weight, device.type):
        assert {x.device.type for x in (weight, weight.grad, state[weight]["exp_avg"])} == {home}

    expected = train("averages", corpora, "host", train__device="cpu")
    assert train("gpt", corpora, "placed", **placed) == close(expected)
    shutil.rmtree("placed/checkpoints/step-00000004")
    both = {"placement__devices": ["cpu", str(device)], "theta__ema_decay": 0.9}
    assert train("gpt", corpora, "placed", **both) == close(expected)
    scores = tm.evaluate_run("placed", device="cpu")[0].scores
    assert scores["valid"]["loss"] == close(expected[4, "valid", "loss"])


@pytest.mark.parametrize("setting", [{"model__dropout": 0.3}, {"theta__noise_scale": 0.05}])
def test_random_draws_are_keyed_by_the_step(setting, corpora, device, close):
    module = torch.get_device_module(device)
    state = getattr(module, "get_rng_state", torch.get_rng_state)
    before = state()
    whole = train("gpt", corpora, "run", **setting)
    assert torch.equal(state(), before)
    assert whole != close(train("gpt", corpora, "plain"))
    shutil.rmtree("run/checkpoints/step-00000004")
    torch.rand(9, device=device)
    assert train("gpt", corpora, "run", **setting) == pytest.approx(whole, rel=1e-4)


def test_eval_loads_the_weights_alone(corpora, close):
    train("averages", corpora, "run")
    expected = numbers("run")[4, "valid", "loss"]
    (optimizer := Path("run/checkpoints/step-00000004/optimizer.safetensors")).touch()
    assert load_file(optimizer)
    optimizer.unlink()
    assert tm.evaluate_run("run")[0].scores["valid"]["loss"] == close(expected)


def test_a_step_that_is_not_finite_is_skipped(corpora):
    job = config("xl", corpora).prepare()
    batches, model = iter(job.batches), job.driver.task.model
    bias = model.blocks[0].attention.output.bias.detach()
    before = model.tokens.weight.detach().cpu().clone()
    bias.fill_(torch.nan)
    assert job.driver.train_step(next(batches), 1, 0.01).metrics["skipped"] == 1
    assert torch.equal(model.tokens.weight.detach().cpu(), before)
    bias.fill_(0)
    assert "skipped" not in job.driver.train_step(next(batches), 2, 0.01).metrics
