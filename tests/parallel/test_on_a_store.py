"""Ranks whose data and run folder lie on a slow and failing object store."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
from flaky_proxy import FlakyProxy
from s3_server import s3, s3_server  # noqa: F401
from support import make_corpus

import tokenmill as tm
from tokenmill.core import remote

# ruff: noqa: F811 - fixtures are imported, then named as arguments.

SETTINGS = {"data.split": "8,1,1", "data.seq_length": 24, "data.batch_size": 4, "model.hidden": 16}
SETTINGS |= {"model.layers": 1, "train.precision": "fp32", "train.eval_batches": 1}
SETTINGS |= {"train.steps": 40, "train.checkpoint_every": 5, "parallel.shard": True}


def start(size, url, data, cache):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    variables = os.environ | meeting | {"TOKENMILL_CACHE": str(cache), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tokenmill", "train", "lm.llama.Tiny", "--run-dir", url]
    command += [f"--set={key}={value}" for key, value in (SETTINGS | {"data.train": data}).items()]
    return [
        subprocess.Popen(command, env=variables | {"WORLD_SIZE": str(size), "RANK": str(rank)})
        for rank in range(size)
    ]


def losses(content):
    return [(line["step"], line["loss"]) for line in map(json.loads, content.splitlines())]


def test_four_ranks_are_killed_and_two_on_another_machine_log_one_processs_losses(
    s3,
    s3_server,
    tmp_path,
):
    local = make_corpus(
        tmp_path, [f"The wheel turns {n} times. " * (1 + n % 7) for n in range(200)]
    )
    tm.run_experiment("lm.llama.Tiny", tmp_path / "one", SETTINGS | {"data.train": local.path})
    bucket = s3_server.url()
    data, url, ranks = tm.merge(local, f"{bucket}/data").path, f"{bucket}/run", []
    try:
        with FlakyProxy(s3_server.environment["AWS_ENDPOINT_URL"]).running() as proxy:
            ranks += start(4, url, data, tmp_path / "first")
            # In the middle of an upload, with two checkpoints at the URL.
            while not proxy.count("PUT", "step-00000015"):
                assert [rank.poll() for rank in ranks] == [None] * 4
                time.sleep(0.01)
            for rank in ranks:
                rank.kill()
            ranks += start(2, url, data, tmp_path / "second")
            assert [rank.wait(300) for rank in ranks[4:]] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert proxy.failures and proxy.count("GET", "step-00000010/model.pieces/rank-00003")
    found = losses(remote.read_if_present(f"{url}/metrics.jsonl"))
    wanted = losses((tmp_path / "one/metrics.jsonl").read_text())
    assert found == [(step, pytest.approx(loss, abs=1e-4)) for step, loss in wanted]
