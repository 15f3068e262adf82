"""Several ranks on CUDA. NCCL wants a GPU for each, so on a single one they talk over gloo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from devices.experiments import config, numbers, train

import tokenmill as tm

LAYOUTS = {
    "ddp": ("glm", {}),
    "own": ("own", {}),
    "memory": ("xl", {}),
    "flex": ("llama-packed", {"data__seq_length": 256, "train__compile": True}),
    "shard": ("llama", {"parallel__shard": True}),
    "tensor": ("gpt", {"parallel__tensor": 2}),
}


def launch(ranks, *arguments, **variables):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    paths = [str(Path(__file__).parents[1]), *sys.path]
    env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "PYTHONPATH": ":".join(paths)}
    return subprocess.run(
        [*command, *map(str, arguments)],
        env={**os.environ, **env, **variables},
        capture_output=True,
        text=True,
        timeout=200,
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_have_one_processs_losses(layout, corpora, close):
    done = launch(2, __file__, layout, json.dumps(corpora, default=str))
    assert done.returncode == 0, done.stderr[-5000:]
    case, keys = LAYOUTS[layout]
    own = {key: value for key, value in keys.items() if key.startswith("data")}
    assert numbers("two") == close(train(case, corpora, "one", train__device="cpu", **own))


def test_two_ranks_on_one_gpu_are_told_so_and_may_take_the_cpu(corpora):
    flags = ["-m", "tokenmill", "train", "lm.gpt.Tiny", f"--set=data.train={corpora['web']}"]
    flags += ["--set=train.steps=1", "--set=data.split=9,1,0", "--run-dir=run"]
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    assert "two ranks use the same GPU" in launch(2, *flags, CUDA_VISIBLE_DEVICES=first).stderr
    on_cpu = launch(2, *flags, "--set=train.device=cpu", CUDA_VISIBLE_DEVICES=first)
    assert on_cpu.returncode == 0, on_cpu.stderr[-5000:]


def test_trainer_sums_sparse_and_dense_gradients_over_nccl():
    done = launch(min(torch.cuda.device_count(), 2), __file__, "sparse")
    assert done.returncode == 0, done.stderr[-5000:]


def sum_sparse_gradients():
    from tokenmill.trainer.drivers.for_torch import TorchFramework

    tables = torch.nn.ModuleList(torch.nn.Embedding(4, 1, sparse=x) for x in (True, False))
    driver = TorchFramework(tables, [torch.optim.SGD(tables.parameters())], "cuda", fp16=False)
    ranks = driver._join()  # Also where one GPU leaves room for only one rank.
    assert "nccl" in torch.distributed.get_backend()
    sum(table(torch.tensor([1, 1, 3], device=driver.device)).sum() for table in tables).backward()
    driver.sum_over_ranks(1.0)
    assert tables[0].weight.grad.is_sparse
    for table in tables:
        assert (table.weight.grad.to_dense()[:, 0] / ranks.size).tolist() == [0, 2, 0, 1]


if __name__ == "__main__":
    if sys.argv[1] == "sparse":
        sys.exit(sum_sparse_gradients())
    if torch.cuda.device_count() == 1:
        torch.distributed.init_process_group("gloo")
    case, keys = LAYOUTS[sys.argv[1]]
    tm.run_experiment(config(case, json.loads(sys.argv[2]), **keys), "two")
