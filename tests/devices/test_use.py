"""The commands, the waits of a step, decoding and `Trainer`, on an accelerator."""

import pytest
import torch
from devices.experiments import CASES, config, lines, train
from support import run_cli, write_jsonl

import tokenmill as tm
from tokenmill.models.loss import summed_cross_entropy

# torch's Adafactor reads each weight's norm, and the check of numerics reads each layer's output.
# The models of transformers read their masks on the host.
QUIET = [case for case in CASES if not case.startswith(("adafactor", "checked", "hf-"))]


@pytest.mark.parametrize("case", QUIET)
def test_a_step_of_four_micro_batches_waits_once(case, corpora, device, waits):
    if case == "lstm" and device.type == "twin":
        pytest.skip("the stand-in has no LSTM")
    job = config(case, corpora, train__micro_batch_size=1, train__clip_norm=0.01).prepare()
    batches = iter(job.batches)
    for step in range(1, 7):
        with waits() as found:
            job.driver.train_step(next(batches), step, 0.01)
        assert len(found) == 1 or step < 3, found  # The first steps set the optimizers up.
    with waits() as found:
        job.driver.evaluate(next(iter(next(iter(job.eval_sets.values()))())))
    assert len(found) == 1, found


def test_batches_are_built_ahead_unless_the_cpu_trains(corpora):
    def depth(**settings):
        return config("gpt", corpora, **settings).prepare().batches._prefetcher._depth

    assert (depth(), depth(data__prefetch=0), depth(train__device="cpu")) == (2, 0, 0)


def test_the_commands_say_which_device_they_take(corpora, device):
    settings = {"data.train": corpora["web"], "data.split": "9,1,0", "train.steps": 2}
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    trained = run_cli("train", "lm.gpt.Tiny", "--run-dir", "run", *flags)
    line = next(line for line in trained.stderr.splitlines() if line.startswith("Training"))
    assert f"({device}" in line and line.endswith(" attention).")
    assert run_cli("eval", "run", "--decode", "--max-new-tokens", "3").returncode == 0
    generate = "generate", "run", "--prompt", "the", "--max-new-tokens", "3"
    assert f"Generating on {device}" in run_cli(*generate).stderr
    on_cpu = run_cli(*generate, "--device", "cpu")
    assert (on_cpu.stdout[:3], on_cpu.stderr) == ("the", "")


def test_a_device_that_is_not_there_is_refused_with_those_that_are(corpora, device):
    for name in f"{device.type}:99", "mps", "meta", "gpu":
        with pytest.raises(tm.TokenmillError, match=f"={name} cannot be used.*cpu, {device}"):
            config("gpt", corpora, train__device=name).prepare()


def test_a_task_with_one_visible_device_takes_it_whatever_its_local_rank(
    corpora, device, monkeypatch
):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert config("gpt", corpora).prepare().driver.device == device
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    with pytest.raises(tm.TokenmillError, match="Set --nproc-per-node to 2"):
        config("gpt", corpora).prepare()


@pytest.mark.parametrize("case", ["gpt", "llama", "xl", "lstm", "glm"])
def test_generate_gives_the_cpus_text(case, corpora, device, monkeypatch):
    if case == "lstm" and device.type == "twin":
        pytest.skip("the stand-in has no LSTM")
    train(case, corpora, "run", train__device="cpu")
    prompts = ["the [MASK] turns", "a [MASK]"] if case == "glm" else ["the mill stands", "a"]

    def texts(**options):
        methods = {"temperature": 0}, {"seed": 1}, {"beams": 2}
        return [tm.generate("run", prompts, max_new_tokens=5, **x, **options) for x in methods]

    expected = texts(device="cpu")
    monkeypatch.setattr("tokenmill.decoding.generation.has_bf16", lambda device: False)
    assert texts() == expected


def test_generate_computes_in_bf16_where_the_device_has_it(corpora, device, monkeypatch):
    train("llama", corpora, "run", train__device="cpu", train__steps=60, train__decay_steps=60)
    monkeypatch.setattr("tokenmill.decoding.generation.has_bf16", lambda device: True)
    seen = set()

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Linear):
            seen.add((output.device, output.dtype))

    options = {"temperature": 0, "max_new_tokens": 1}
    with torch.nn.modules.module.register_module_forward_hook(note):
        found = tm.generate("run", ["the mil", "its whe"], **options)
    assert seen == {(device, torch.bfloat16)}
    assert found == tm.generate("run", ["the mil", "its whe"], device="cpu", **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spread", [1, 100])
def test_the_loss_on_an_aligned_matrix_is_the_plain_one(device, dtype, spread):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(300, 16) * spread).to(dtype), torch.randn(97, 16).to(dtype)
    targets, mask = torch.randint(97, (300,)), torch.tensor([0, 1, 0.5])[torch.randint(3, (300,))]
    plain = [x.float().clone().requires_grad_() for x in (hidden, weight)]
    losses = torch.nn.functional.cross_entropy(plain[0] @ plain[1].T, targets, reduction="none")
    expected = (total := (losses * mask).sum()), *torch.autograd.grad(total, plain)
    there = [x.detach().to(device).requires_grad_() for x in plain]
    with torch.autocast(device.type, torch.bfloat16, dtype == torch.bfloat16):
        loss = summed_cross_entropy(*there, targets.to(device), mask.to(device), 64)
    for found, wanted in zip((loss, *torch.autograd.grad(loss, there)), expected, strict=True):
        assert found.shape == wanted.shape
        error = (found.detach().cpu() - wanted).norm() / wanted.norm()
        assert error < (1e-4 if dtype == torch.float32 else 0.05)


class Parity(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 2)

    def evaluate_step(self, word):
        return {"pred": self.head(self.words(word))}

    def train_step(self, word, target):
        return {"loss": torch.nn.functional.cross_entropy(self.head(self.words(word)), target)}


def test_trainer_trains_evaluates_and_resumes_as_on_the_cpu(device, close):
    def trained(where, epochs, folder, resume=False):
        torch.manual_seed(0)
        rows = tm.DataSet({"word": [*range(9)] * 2, "target": [n % 2 for n in range(9)] * 2})
        trainer = tm.Trainer(
            model := Parity(),
            tm.TorchDataLoader(rows, batch_size=4, shuffle=True, seed=1),
            torch.optim.Adam(model.parameters(), lr=0.1),
            device=where,
            n_epochs=epochs,
            evaluate_dataloaders=tm.TorchDataLoader(rows, batch_size=5),
            metrics={"acc": tm.Accuracy()},
            callbacks=[tm.CheckpointCallback(folder, last=True), tm.GradClipCallback(0.5)],
        )
        trainer.run(resume_from=folder if resume else None)
        return model.head.weight, trainer.history

    expected, history = trained("cpu", 3, "host")
    trained(device.type, 1, "there")
    for where, epochs in (0, 2), ("auto", 3):
        found, later = trained(where, epochs, "there", resume=True)
        assert found.device == device
    assert found.detach().cpu().flatten().tolist() == close(expected.flatten().tolist())
    assert later[-1] == history[-1]


@pytest.mark.parametrize("case", ["gpt", "fast", "xl", "glm"])
def test_scores_are_those_of_the_cpu_during_a_run_and_after_it(case, corpora, device, close):
    texts = [f"the mill stands by {word}" for word in ("a", "the", "its")]
    file = str(write_jsonl("questions.jsonl", texts))
    train(case, corpora, "run", train__benchmarks=f"lambada={file}")
    host, there = (
        tm.score("run", text=file, benchmarks={"lambada": file}, device=where)
        for where in ("cpu", str(device))
    )
    assert there["text"] == close(host["text"]) and there["lambada"] == close(host["lambada"])
    during = [line for line in lines("run") if line.get("set") == "benchmark/lambada"][-1]
    assert during["perplexity"] == close(host["lambada"]["perplexity"])
