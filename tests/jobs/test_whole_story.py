"""Ray, S3 and tensor parallelism together."""

import json
import os
import random
import subprocess
import time

import pytest
from ray_cluster import ENVIRONMENT, free_port, ray_cluster
from s3_server import s3, s3_server  # noqa: F401
from support import TOKENMILL, run_cli, tiny_tokenizer, write_jsonl

SETTINGS = "model.hidden=32 model.layers=1 data.seq_length=16 data.split=9,1,0 train.precision=fp32"
SETTINGS += " train.steps=60 train.checkpoint_every=5 train.eval_every=0 train.eval_batches=1"


def losses(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if "lr" in line]


def test_built_on_ray_into_s3_killed_on_two_ranks_and_finished_on_one(s3, tmp_path):  # noqa: F811
    draw = random.Random(0)
    texts = [" ".join(draw.choices(["the", "mill", "turns", "42"], k=30)) for _ in range(500)]
    tiny_tokenizer().save(tmp_path / "tokenizer")
    build = [*TOKENMILL, "preprocess", "--input", write_jsonl(tmp_path / "in.jsonl", texts)]
    build += ["--tokenizer", tmp_path / "tokenizer", "--output-prefix", f"{s3}/web"]
    env = {**os.environ, **ENVIRONMENT, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with ray_cluster([1]) as address:
        subprocess.run([*build, "--ray-address", address], env=env, check=True)

    train = ["train", "lm.gpt.Tiny", f"--set=data.train={s3}/web_text_document"]
    train += [f"--set={setting}" for setting in SETTINGS.split()]
    run, whole = tmp_path / "run", tmp_path / "whole"
    env |= {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [*TOKENMILL, *train, "--run-dir", run, "--set=parallel.tensor=2"]
    ranks = [subprocess.Popen(command, env={**env, "RANK": n, "LOCAL_RANK": n}) for n in "01"]
    try:
        while not (run / "checkpoints/step-00000010").exists():
            assert all(rank.poll() is None for rank in ranks)
            time.sleep(0.005)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert not (run / "checkpoints/step-00000060").exists()

    assert "Resuming after step" in run_cli(*train, "--run-dir", run).stderr
    assert run_cli(*train, "--run-dir", whole).returncode == 0
    assert losses(run) == pytest.approx(losses(whole), abs=1e-4)
    assert len(losses(run)) == 60
