"""What is decided from a GPU's answers, which are scripted here, and the count of operations."""

from contextlib import nullcontext

import pytest
import torch
from devices.experiments import config, lines, make_corpora, train
from support import run_cli
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import tokenmill as tm
from tokenmill.models import attention, devices

CUDA = torch.device("cuda", 0)


@pytest.fixture
def gpu(monkeypatch):
    def become(name, generation):
        def has_bf16(including_emulation=True):
            return including_emulation or generation >= 8

        monkeypatch.setattr(torch.cuda, "is_bf16_supported", has_bf16)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
        monkeypatch.setattr(torch.accelerator, "device_index", nullcontext)

    return become


def test_emulated_bf16_does_not_count(gpu):
    gpu("Tesla T4", 7)
    assert devices.choose_precision("auto", CUDA) == "fp16"
    with pytest.raises(tm.TokenmillError, match="cuda:0 Tesla T4 has no bf16"):
        devices.choose_precision("bf16", CUDA)
    gpu("NVIDIA L4", 8)
    assert devices.choose_precision("auto", CUDA) == "bf16"


@pytest.mark.parametrize(("generation", "override"), [(8, None), (7, None), (8, "0")])
def test_tf32_is_on_inside_alone(gpu, monkeypatch, generation, override):
    gpu("A GPU", generation)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override or "")
    with devices.tf32_products(CUDA):
        assert torch.backends.cuda.matmul.allow_tf32 == (generation == 8 and override is None)
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA A10G", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_a_peak_is_known_by_whole_words_of_the_name(gpu, name, teraflops):
    gpu(name, 8)
    assert devices.peak_flops(CUDA, "bf16") == (teraflops and teraflops * 1e12)
    assert devices.peak_flops(CUDA, "fp32") is None


@pytest.mark.parametrize(
    ("generation", "change", "kernel"),
    [
        (9, {}, "flex"),
        (9, {"dropout": 0.1}, "memory-efficient"),
        (9, {"length": 128}, "memory-efficient"),
        (9, {"flex": False}, "memory-efficient"),
        (9, {"mask": "bias"}, "memory-efficient"),
        (7, {}, "memory-efficient"),
        (9, {"head_size": 6}, "math"),
        (9, {"mask": "causal"}, "cudnn"),
        (9, {"mask": "causal", "length": None}, "flash"),
        (8, {"mask": "causal"}, "flash"),
    ],
)
def test_the_choice_of_an_attention_kernel(gpu, monkeypatch, generation, change, kernel):
    gpu("A GPU", generation)
    empty, cuda = torch.empty, torch.backends.cuda
    monkeypatch.setattr(torch, "empty", lambda *size, device, **more: empty(*size, **more))
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
    monkeypatch.setattr(attention, "_has_triton", lambda: True)
    monkeypatch.setattr(cuda, "can_use_cudnn_attention", lambda _: True)
    monkeypatch.setattr(cuda, "can_use_flash_attention", lambda x: x.attn_mask is None)
    monkeypatch.setattr(cuda, "can_use_efficient_attention", lambda x: x.query.shape[3] % 8 == 0)
    usual = {"head_size": 64, "length": 512, "mask": "segments", "dropout": 0.0, "flex": True}
    assert attention.choose_kernel(CUDA, torch.bfloat16, **usual | change) == kernel


@pytest.fixture
def corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_corpora(tmp_path)


@pytest.mark.parametrize("case", ["gpt", "llama", "glm"])
def test_the_operations_of_a_step_are_those_that_torch_counts(case, corpora):
    job = config(case, corpora, train__device="cpu").prepare()
    batch = next(iter(job.batches))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        job.driver.train_step(batch, 1, 0.0)
    # torch does not count the product that adds to the output matrix's gradient in place.
    in_place = 2 * batch.loss_mask.count_nonzero() * job.driver.task.model.output_weight.numel()
    assert job.driver.task.flops(batch) == counter.get_total_flops() + in_place


def test_the_utilisation_is_logged_unless_weights_are_frozen(corpora, monkeypatch):
    monkeypatch.setattr(devices, "peak_flops", lambda *_: 1e12)
    job = config("gpt", corpora).prepare()
    per_token = job.driver.task.flops(batch := next(iter(job.batches))) / batch.input_ids.numel()
    train("gpt", corpora, "run")
    line = lines("run")[0]
    assert line["mfu"] == pytest.approx(line["tokens_per_second"] * per_token / 1e12)
    train("frozen", corpora, "frozen")
    assert "mfu" not in lines("frozen")[0]


@pytest.mark.parametrize(
    "command", [["eval", "run"], ["generate", "run", "--prompt", "a"]], ids=str
)
def test_a_command_refuses_a_device_that_is_not_there(command):
    done = run_cli(*command, "--device", "cuda:99")
    assert done.returncode == 2
    assert "device=cuda:99 cannot be used: that device is not here. Use one of: cpu" in done.stderr
