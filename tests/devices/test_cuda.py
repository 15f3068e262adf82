"""What only a real GPU shows: kernels, half precision, compiling and pinned memory."""

import math
import shutil

import pytest
import torch
from devices.experiments import config, lines, train
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity, profile

import tokenmill as tm
from tokenmill.models.attention import attend, block_mask, dense_mask
from tokenmill.models.compiling import compiling
from tokenmill.models.devices import has_bf16, peak_flops

LONG = {"data__seq_length": 256, "data__split": "6,2,2", "model__hidden": 128}
HALF = {"train__precision": "auto"}
OPERATIONS = {
    "cudnn": "_scaled_dot_product_cudnn_attention",
    "flash": "_scaled_dot_product_flash_attention",
    "memory-efficient": "_scaled_dot_product_efficient_attention",
    "math": "_scaled_dot_product_attention_math",
    "flex": "triton_tem_",
}


@pytest.fixture
def ampere(device):
    if not has_bf16(device):
        pytest.skip("needs a GPU with bf16, flash attention and flex_attention")


def steps(job, count):
    batches = iter(job.batches)
    return [job.driver.train_step(next(batches), n + 1, 3e-3).metrics for n in range(count)]


def figures(metrics):
    updates = [each for each in metrics if "no_targets" not in each]
    return [each[key] for each in updates for key in ("loss", "grad_norm")]


@pytest.mark.parametrize(
    ("case", "more", "kernels"),
    [
        ("llama", HALF, "cudnn flash"),
        ("llama", {}, "memory-efficient"),
        ("llama-packed", HALF, "flex"),
        ("llama-packed", {}, "flex"),
        ("llama-packed", {**HALF, "train__activation_checkpointing": True}, "flex"),
        ("llama-packed", {**HALF, "train__flex_attention": False}, "memory-efficient"),
        ("llama-packed", {**HALF, "model__dropout": 1e-6}, "memory-efficient"),
        ("llama-packed", {**HALF, "model__head_size": 6}, "math"),
        ("glm", HALF, "flex"),
        ("xl", HALF, "memory-efficient"),
    ],
    ids=str,
)
def test_the_announced_kernel_runs_with_one_wait_and_the_cpus_results(
    case, more, kernels, corpora, ampere, waits
):
    on_cpu = {**LONG, **more, "train__device": "cpu", "train__precision": "fp32"}
    expected = figures(steps(config(case, corpora, **on_cpu).prepare(), 5))
    job = config(case, corpora, **LONG, **more).prepare()
    announced = job.summary.removesuffix(" attention)").rpartition(" ")[2]
    assert announced in kernels.split()
    assert figures(steps(job, 5)) == pytest.approx(expected, rel=0.02)
    batch = next(iter(job.batches))
    job.driver.train_step(batch, 6, 0.0)
    with waits() as found:
        job.driver.train_step(batch, 6, 0.0)
    assert len(found) == 1, found
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace:
        job.driver.train_step(batch, 7, 0.0)
    names = " ".join({event.name for event in trace.events()})
    assert {kernel for kernel, sign in OPERATIONS.items() if sign in names} == {announced}
    assert "Pinned -> Device" in names and "Pageable -> Device" not in names


@pytest.mark.parametrize(("past", "sep"), [(0, None), (70, [300, 0])])
def test_flex_attention_and_its_gradients_equal_those_of_the_dense_mask(past, sep, device, ampere):
    torch.manual_seed(0)
    length, ids = 520, torch.zeros(2, 520, dtype=torch.long)
    segments = torch.tensor([[1] * (past + 290) + [2] * 200 + [0] * 30, [1] * (past + length)])
    sep = sep and torch.tensor(sep)
    heads = [torch.randn(2, 6, length, 64), *torch.randn(2, 2, 2, past + length, 64)]
    heads, pull = [x.bfloat16() for x in heads], torch.randn(2, 6, length, 64)

    def results(heads, mask):
        mixed = attend(*(x.requires_grad_() for x in heads), mask, 0.0, None)
        return mixed, *torch.autograd.grad(mixed, heads, pull.to(mixed))

    expected = results([x.double() for x in heads], dense_mask(ids, past, segments, sep, None))
    there = [None if x is None else x.to(device) for x in (segments, sep)]
    with compiling(asked=False):
        found = results([x.to(device) for x in heads], block_mask(ids.to(device), past, *there))
    for ours, exact in zip(found, expected, strict=True):
        assert (ours.cpu() - exact).norm() / exact.norm() < 0.01


@pytest.mark.parametrize("case", ["gpt", "llama-packed", "glm", "xl", "lstm", "own"])
def test_a_compiled_run_has_no_graph_break_and_the_same_losses(case, corpora, ampere):
    keys = HALF | ({} if case == "own" else LONG)
    expected = train(case, corpora, "plain", train__flex_attention=False, **keys)
    counters.clear()
    found = train(case, corpora, "compiled", train__compile=True, **keys)
    assert found == pytest.approx(expected, rel=0.02)
    assert not counters["graph_break"]


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("case", ["gpt", "llama", "glm", "xl", "lstm", "tasks", "images", "own"])
def test_half_precision_stays_near_the_cpus_results_and_resumes(case, precision, corpora):
    expected = train(case, corpora, "host", train__device="cpu")
    keys = {"train__precision": precision, "train__loss_scale": 256}
    for _ in range(2):
        found = {k: x for k, x in train(case, corpora, "run", **keys).items() if k in expected}
        assert found == pytest.approx(expected, rel=0.05)
        shutil.rmtree("run/checkpoints/step-00000004")


def test_tf32_is_on_in_a_step_alone(corpora, ampere):
    job, seen = config("gpt", corpora).prepare(), []
    hook = job.driver.task.model.norm.register_forward_hook
    hook(lambda *_: seen.append(torch.backends.cuda.matmul.allow_tf32))
    steps(job, 1)
    assert "fp32 with TF32" in job.summary
    assert (set(seen), torch.backends.cuda.matmul.allow_tf32) == ({True}, False)


def test_the_utilisation_is_logged_where_the_peak_is_known(corpora, device):
    if peak_flops(device, "bf16") is None:
        pytest.skip("this GPU's peak is not known")
    train("gpt", corpora, "run", **HALF)
    assert 0 < lines("run")[0]["mfu"] < 1


def test_loaders_pin_their_batches(corpora):
    options = {"batch_size": 2, "backend": "torch", "prefetch": 2}
    for pin in False, True:
        batch = next(tm.Loader(corpora["web"], tm.Causal(8), pin_memory=pin, **options))
        assert {tensor.is_pinned() for tensor in batch.values()} == {pin}
        rows = tm.DataSet({"x": [[1, 2], [3]]})
        assert next(iter(tm.TorchDataLoader(rows, pin_memory=pin)))["x"].is_pinned() == pin
    nested = [tm.NestedMap(inner=tm.NestedMap(x=torch.ones(2)))]
    assert next(iter(torch.utils.data.DataLoader(nested, pin_memory=True))).inner.x.is_pinned()


def test_a_run_that_does_not_fit_says_what_to_lower(corpora, device):
    rows = math.ceil(torch.cuda.get_device_properties(device).total_memory / (256 * 2**16 * 4))
    wide = {"data__batch_size": 2 * rows, "train__micro_batch_size": None, "model__inner": 2**16}
    with pytest.raises(tm.TokenmillError, match=r"Lower train\.micro_batch_size"):
        train("gpt", corpora, "run", **LONG, **wide)
