"""LeNet5, and through it what any task gets: layers, theta, checks and placement."""

import gzip
import json
import math
import struct

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tokenmill as tm
from tokenmill.core.checks import ChecksConfig, checking
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.models.initializers import InitConfig
from tokenmill.train.settings import PlacementConfig

NAME = "image.mnist.LeNet5"


@pytest.fixture
def small(tmp_path):
    """Overrides for a small net on images in which the label's row is bright."""
    for part, count, pack, end in (("train", 100, gzip.compress, ".gz"), ("t10k", 30, bytes, "")):
        labels = (np.arange(count) % 8).astype(np.uint8)
        images = np.random.default_rng(count).integers(0, 60, (count, 8, 8), np.uint8)
        images[np.arange(count), labels] = 255
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            head = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (tmp_path / f"{part}-{name}-ubyte{end}").write_bytes(pack(head + array.tobytes()))
    return {
        "data.train": tmp_path,
        "data.batch_size": 16,
        "model.input_shape": [1, 8, 8],
        "model.layers[2].outputs": 32,
        "train.lr": 3e-3,
        "train.precision": "fp32",
    }


def saved(run, step, name="model"):
    return load_file(run / "checkpoints" / f"step-{step:08}" / f"{name}.safetensors")


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def start(overrides):
    job = tm.get_experiment(NAME, overrides).prepare()
    return job.driver, job.driver.task.model, next(iter(job.batches))


def test_lenet_has_lingvos_size():
    assert sum(p.numel() for p in tm.get_experiment(NAME).model.build().parameters()) == 763_810


def test_it_learns_and_resumes_exactly_with_noise_averages_and_checks(small, tmp_path):
    small |= {"theta.noise_scale": 0.01, "theta.ema_decay": 0.9, "checks.numerics": True}
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    for run, steps in ((whole, 30), (parts, 9), (parts, 30)):
        tm.run_experiment(NAME, run, small | {"train.steps": steps})
    assert same(saved(whole, 30), saved(parts, 30))
    assert same(saved(whole, 30, "task"), saved(parts, 30, "task"))
    assert json.loads((whole / "metrics.jsonl").read_text().splitlines()[-1])["accuracy"] > 0.9
    assert same(start(small | {"model.init_from": whole})[1].state_dict(), saved(whole, 30))


def test_an_epoch_has_each_image_once_standardised(small):
    job = tm.get_experiment(NAME, small | {"data.batch_size": 100}).prepare()
    batches = iter(job.batches)
    first, second = next(batches).images.flatten(1), next(batches).images.flatten(1)
    assert len(first.unique(dim=0)) == 100
    assert not torch.equal(first, second)
    assert torch.allclose(first.std(1, correction=0), torch.ones(100))
    assert first.mean(1).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train-images-idx3-ubyte.gz", lambda data: data[:-9], "is damaged"),
        ("t10k-images-idx3-ubyte", lambda data: data[:-1], "declares the shape"),
        ("t10k-images-idx3-ubyte", lambda data: b"text", "not an IDX file"),
        ("t10k-labels-idx1-ubyte", lambda data: data[:7] + b"\1\0", "30 t10k images and 1 labels"),
        ("t10k-labels-idx1-ubyte", lambda data: data[:-1] + b"\x0a", "Raise model.classes"),
    ],
)
def test_bad_files_are_refused(small, tmp_path, name, damage, message):
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(tm.TokenmillError, match=message):
        start(small)


def test_a_layer_inherits_the_nearest_init(small):
    small |= {"model.init": {"method": "constant", "scale": 1}}
    small |= {"model.layers[1].init": {"method": "constant", "scale": 2}}
    weights = [p.unique().tolist() for p in start(small)[1].parameters() if p.ndim > 1]
    assert weights == [[1], [2], [1], [1]]


@pytest.mark.parametrize(
    ("options", "deviation", "bound"),
    [
        ({}, (2 / 500) ** 0.5, (6 / 500) ** 0.5),
        ({"method": "kaiming"}, (2 / 400) ** 0.5, (6 / 400) ** 0.5),
        ({"method": "gaussian", "over_root_of": "fan_in"}, 0.05, math.inf),
        ({"method": "truncated_gaussian", "over_root_of": "fan_out"}, 0.08796, 0.2),
        ({"method": "uniform", "scale": 3}, 3**0.5, 3),
        ({"method": "uniform_positive"}, 12**-0.5, 1),
    ],
)
def test_init_methods(options, deviation, bound):
    first, second = torch.empty(2, 100, 400)
    for weight in (first, second):
        InitConfig(seed=1, **options).fill(weight, "layer")
    assert torch.equal(first, second)
    assert first.std() == pytest.approx(deviation, rel=0.02)
    assert first.abs().max() <= bound + 1e-7


def test_noise_reaches_training_alone_and_leaves_the_weights_clean(small):
    small |= {"theta.noise_start_step": 2}
    plain, clean, batch = start(small)
    noisy, model, _ = start(small | {"theta.noise_scale": 0.5, "theta.noise_relative_to": "rms"})
    losses = [[d.train_step(batch, s, 0.0).metrics["loss"] for d in (plain, noisy)] for s in (1, 2)]
    assert losses[0][0] == losses[0][1]
    assert losses[1][0] != losses[1][1]
    assert all(p.grad.any() for p in model.parameters())
    assert same(model.state_dict(), clean.state_dict())
    assert noisy.evaluate(batch) == plain.evaluate(batch)


def test_evaluation_uses_the_moving_averages(small):
    driver, model, batch = start(small | {"theta.ema_decay": 0.1})
    plain, reference, _ = start(small)
    driver.train_step(batch, 1, 0.05)
    averages = {k: x.lerp(model.state_dict()[k], 0.9) for k, x in reference.state_dict().items()}
    reference.load_state_dict(averages)
    assert driver.evaluate(batch)["loss"] == pytest.approx(plain.evaluate(batch)["loss"])
    reference.load_state_dict(model.state_dict())
    assert driver.evaluate(batch)["loss"] != pytest.approx(plain.evaluate(batch)["loss"])


def test_weights_go_to_the_least_loaded_device_or_by_name():
    sizes = {"a": 10, "b": 4, "c": 4, "d": 4, "e": 1}
    assert "".join(PlacementConfig(devices=("x", "y")).assign(sizes).values()) == "xyyyx"
    named = PlacementConfig(devices=("x", "y"), by_name=("a=y", "a|e=z"))
    assert "".join(named.assign(sizes).values()) == "yxxxz"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"placement.devices": ["cuda:99"]}, "not here"),
        ({"placement.by_name": ["nothing=cpu"]}, "matches no weight"),
        ({"theta.noise_pattern": "("}, "regular expression"),
        ({"theta.noise_scale": 1, "train.activation_checkpointing": True}, "Unset one"),
        ({"model.layers[1].name": "first"}, "each only once"),
        ({"model.input_shape": [1, 28, 28]}, r"Set it to \[1, 8, 8\]"),
    ],
)
def test_settings_that_cannot_work_are_refused(small, change, message):
    with pytest.raises(ConfigError, match=message):
        start(small | change)


def test_numerics_name_the_layer_and_the_step(small):
    driver, model, batch = start(small | {"checks.numerics": True})
    model.body.second.conv[0].weight.data[0] = math.nan
    with pytest.raises(DataError, match=r"step 3, the output of model\.body\.second\.conv\.0 is"):
        driver.train_step(batch, 3, 0.1)
    driver, model, batch = start(small)
    model.body.second.conv[0].weight.data[0] = math.nan
    assert driver.train_step(batch, 3, 0.1).metrics["skipped"] == 1


def test_asserts_follow_their_switch(small):
    driver, _, batch = start(small)
    batch.labels[0] = -100  # Which torch's loss would pass over.
    with pytest.raises(DataError, match="labels holds -100"):
        driver.evaluate(batch)
    assert start(small | {"checks.asserts": False})[0].evaluate(batch)["loss"][0] > 0
    with pytest.raises(DataError, match=r"x has shape \[2, 3\]"):
        tm.check_shape(np.zeros((2, 3)), (-1, 3, 1), "x")


def test_a_check_that_is_off_does_not_touch_its_values():
    opaque = object()
    with checking(ChecksConfig(asserts=False, numerics=False)):
        assert tm.check_shape(opaque, (1,), "x") is opaque
        assert tm.check_range(opaque, 0, 1, "x") is opaque
        assert tm.check_numerics(opaque, "x") is opaque
