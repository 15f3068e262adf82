"""Two real ranks over gloo beside one process."""

import json
import os
import subprocess
import sys

import pytest
import torch

import tokenmill as tm

UNEVEN_SIZES = (9, 11)  # The last step leaves a rank no row, or one fewer than the other.


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 2)

    def evaluate_step(self, word):
        return {"pred": self.head(self.words(word))}

    def train_step(self, word, target):
        losses = torch.nn.functional.cross_entropy(
            self.head(self.words(word)), target, reduction="none"
        )
        counted = word > 4  # So ranks weigh unequally, and at times one has no loss at all.
        return {"loss": losses[counted].mean(), "loss_weight": counted.sum()}


class Seen(tm.Metric):
    def update(self, pred):
        self.counts["samples"] += len(pred)

    def get_metric(self):
        return dict(self.counts)


class Losses(tm.Callback):
    def __init__(self):
        self.values = []

    def on_step_end(self, trainer):
        self.values.append(trainer.loss)


def train(batch_size, epochs, folder, resume=False, seed=0, size=24, aggregate=None):
    torch.manual_seed(seed)
    rows = tm.DataSet(
        {"word": [n % 9 for n in range(size)], "target": [n % 9 % 2 for n in range(size)]}
    )
    model, losses = Model(), Losses()
    trainer = tm.Trainer(
        model,
        tm.TorchDataLoader(rows, batch_size=batch_size, shuffle=True, seed=1),
        torch.optim.SGD(model.parameters(), lr=0.3),
        n_epochs=epochs,
        evaluate_dataloaders=tm.TorchDataLoader(rows[:11], batch_size=2),
        metrics={"acc": tm.Accuracy(), "seen": Seen(aggregate_when_get_metric=aggregate)},
        callbacks=[losses, tm.CheckpointCallback(folder, last=True), tm.GradClipCallback(0.5)],
    )
    trainer.run(resume_from=folder if resume else None)
    return losses.values, trainer.history


def test_two_ranks_train_as_one_process_and_it_resumes_their_checkpoint(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [*launch, __file__, tmp_path / "two"], capture_output=True, text=True, env=env
    )
    assert result.returncode == 0, result.stderr
    merged, (losses, history), *uneven = json.loads(result.stdout.splitlines()[-1])
    rest, _ = train(4, 4, tmp_path / "two", resume=True)
    expected, scores = train(4, 4, tmp_path / "one")
    assert losses + rest == pytest.approx(expected, abs=1e-5)
    assert history == scores[:3]
    assert history[-1]["samples#seen"] == 11
    assert merged == [{"samples": 3}, {"samples": 3}, {"samples": 1}]
    for size, (losses, history) in zip(UNEVEN_SIZES, uneven, strict=True):  # Repeats add no loss.
        alone, _ = train(4, 6, tmp_path / f"alone{size}", size=size)
        assert losses == pytest.approx(alone, abs=1e-5)
        assert history[-1]["samples#seen"] == size  # Whether it aggregates or not.


def seen_by_hand(rank):
    """Asked twice with aggregation, then once without."""
    merging, alone = Seen(aggregate_when_get_metric=True), Seen()
    for metric in merging, alone:
        metric.update([0] * (rank + 1))
    return [merging.get_metric(), merging.get_metric(), alone.get_metric()]


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    outcome = [train(2, 3, sys.argv[1], seed=rank)]
    for size, aggregate in zip(UNEVEN_SIZES, (True, False), strict=True):
        folder = f"{sys.argv[1]}{size}"
        outcome.append(train(2, 6, folder, seed=rank, size=size, aggregate=aggregate))
    outcome.insert(0, seen_by_hand(rank))
    if rank == 0:
        print(json.dumps(outcome))
