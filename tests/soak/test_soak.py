"""The soak script: a tiny run of it passes, and its checks can fail."""

import importlib
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import run_cli, tiny_tokenizer

HERE = Path(__file__).parent

# Makes a build leave a file that is different each time.
UNSTEADY = """
import os, sys
def spoil(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("/out/web_text_document.json"):
        with open(str(arguments[1]).removesuffix("json") + "stray", "w") as file:
            file.write(str(os.getpid()))
sys.addaudithook(spoil)
"""


def soak(*flags, **variables):
    command = [sys.executable, HERE / "soak.py", *flags]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **variables})


@pytest.fixture
def make_job(tmp_path, monkeypatch):
    """A job whose unbroken run happens in this process."""
    monkeypatch.syspath_prepend(HERE)
    tiny_tokenizer().save(tmp_path / "tokenizer")

    def succeed(command):
        assert run_cli(*command.arguments).returncode == 0

    def make(module, name):
        for each in ("jobs", "trainings"):
            monkeypatch.setattr(importlib.import_module(each), "succeed", succeed)
        kind = getattr(importlib.import_module(module), name)
        job = kind(tmp_path / "job", 0, random.Random(0), tmp_path / "tokenizer")
        job.run_unbroken()
        job.check_remains()
        job.check_end()
        return job, importlib.import_module("processes").Fault

    return make


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_a_tiny_soak_finds_no_fault():
    result = soak("--kills", "2")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "in all: 2 kills" in result.stdout and "2 full disks" in result.stdout


def test_a_difference_ends_the_soak_with_a_failure(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(UNSTEADY)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = soak("--kills", "1", PYTHONPATH=path)
    # A kill after the swap has the stray file found before the rerun, and one before it after.
    found = "neither the old corpus nor the new" in result.stdout or "stray: " in result.stdout
    assert result.returncode == 1 and found, result.stdout + result.stderr


def test_one_changed_bit_of_a_corpus_is_found(make_job):
    job, fault = make_job("builds", "Build")
    flip_last_bit(min(job.out.glob("web_text_document*.bin")))
    with pytest.raises(fault, match="neither the old corpus nor the new"):
        job.check_remains()
    with pytest.raises(fault, match="differs in 1 places"):
        job.check_end()


def test_a_repeated_step_and_a_changed_weight_are_found(make_job, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    job, fault = make_job("trainings", "Training")
    lines = (metrics := job.out / "metrics.jsonl").read_text().splitlines(keepends=True)
    metrics.write_text("".join([*lines[:2], *lines[1:]]))
    with pytest.raises(fault, match=r"metrics\.jsonl"):
        job.check_end()
    flip_last_bit(max(job.out.glob("checkpoints/*/model.safetensors")))
    with pytest.raises(fault, match=r"model\.safetensors"):
        job.check_remains()
