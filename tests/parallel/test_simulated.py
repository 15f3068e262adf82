"""One rank of many, in torch's fake process group: what it holds, builds, sends and reads."""

import shutil
from collections import Counter

import pytest
import torch
from support import run_cli, write_corpus
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tokenmill as tm
from tokenmill.models import storage
from tokenmill.models.parts import Block
from tokenmill.runs.folder import RunFolder
from tokenmill.tasks.initial_model import initial_model, initial_weights
from tokenmill.train.driver import TorchDriver

LAYERS, HIDDEN, LENGTH = 6, 64, 16
SMALL = {"model.layers": LAYERS, "model.hidden": HIDDEN, "model.heads": 4, "train.steps": 2}
SMALL |= {"data.seq_length": LENGTH, "data.batch_size": 8, "data.split": "1,0,0"}


@pytest.fixture
def train(tmp_path):
    corpus = write_corpus(tmp_path / "c", [range(50)] * 40, vocab_size=64)

    def run(size, more=(), folder="run"):
        if size > 1:
            distributed.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
        try:
            settings = {**SMALL, "data.train": corpus.path, **dict(more)}
            tm.run_experiment("lm.llama.Tiny", tmp_path / folder, settings)
        finally:
            if size > 1:
                distributed.destroy_process_group()
        return RunFolder(tmp_path / folder)

    return run


@pytest.fixture
def in_step_2(monkeypatch):
    """Runs the second step in a context, and gives its driver and batch."""
    seen, take = {}, TorchDriver.train_step

    def arrange(context):
        def step(driver, batch, number, lr):
            if number != 2:
                return take(driver, batch, number, lr)
            seen.update(driver=driver, batch=batch)
            with context:
                return take(driver, batch, number, lr)

        monkeypatch.setattr(TorchDriver, "train_step", step)
        return seen

    return arrange


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        name = function.name()
        if "c10d" in name and ("reduce" in name or "gather" in name):
            tensor = next(x for x in tree_leaves(args) if isinstance(x, torch.Tensor))
            self.sent.append((name.partition("::")[2], tensor.dtype, tensor.numel()))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["gpt", "llama", "glm", "xl", "lstm"])
@pytest.mark.parametrize("init", [None, {"method": "truncated_gaussian"}, {"seed": 3}])
def test_weights_drawn_a_layer_at_a_time_are_those_of_one_process(family, init):
    settings = {"model.hidden": 16, **({"model.init": init} if init else {})}
    config = tm.get_experiment(f"lm.{family}.Tiny", settings).model
    config = config.resolved(vocab_size=50, seq_length=8)
    drawn = {name: stored.whole().clone() for name, stored in initial_weights(config, 7)}
    torch.testing.assert_close(drawn, dict(initial_model(config, 7).state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("source", ["seed", "run", "export", "resume"])
def test_a_rank_starts_with_its_slices_and_never_builds_the_model(
    train, tmp_path, monkeypatch, source
):
    frozen = {"train.lr": 1e-30, "train.weight_decay": 0}
    whole = tm.load_model(first := train(1, frozen, "one").path).state_dict()
    more = {**frozen, "parallel.shard": True}
    if source == "resume":
        shutil.copytree(first, tmp_path / "run", symlinks=True)
        more["train.steps"] = 3
    elif source != "seed":
        start = first if source == "run" else tm.export(first, tmp_path / "out", shard_bytes=9999)
        more |= {"model.init_from": str(start), "seed": 5}
    made, construct = [], Block.__init__

    def watched(block, *arguments):
        construct(block, *arguments)
        made.extend(weight.device.type for weight in block.parameters())

    monkeypatch.setattr(Block, "__init__", watched)
    path = train(8, more).newest_checkpoint() / "model.pieces/rank-00000.safetensors"
    assert set(made) == {"meta"}
    own = {name: weight.chunk(8)[0] for name, weight in whole.items()}
    torch.testing.assert_close(storage.read_tensors(path), own, rtol=0, atol=1e-20)


def test_a_rank_resumes_from_its_own_files_alone(train):
    """The other seven ranks have written nothing."""
    train(8, {"parallel.shard": True})
    assert train(8, {"parallel.shard": True, "train.steps": 3}).checkpoints.steps()[-1] == 3


def test_a_step_builds_its_own_rows_and_sends_its_figures_once(train, in_step_2):
    seen = in_step_2(watch := Collectives())
    train(4, {"parallel.shard": True, "train.micro_batch_size": 1})
    assert len(seen["batch"]["input_ids"]) == 2
    others = [each for each in watch.sent if "_base" not in each[0]]  # Those move the weights.
    assert [(name, size < 32) for name, _, size in others] == [("allreduce_", True)]


def test_groups_of_shards_sum_their_gradients_once_in_a_step(train, in_step_2):
    in_step_2(watch := Collectives())
    train(4, {"parallel.shard": True, "parallel.shard_ranks": 2, "train.micro_batch_size": 1})
    summed = [
        size for name, dtype, size in watch.sent if (name, dtype) == ("allreduce_", torch.float32)
    ]
    assert LAYERS < len(summed) <= LAYERS + 2


def test_tensor_parallel_ranks_send_what_megatrons_do(train, in_step_2):
    in_step_2(watch := Collectives())
    train(2, {"parallel.tensor": 2, "train.precision": "bf16", "model.qk_norm": True})
    tokens = 8 * LENGTH
    large = Counter((dtype, size) for _, dtype, size in watch.sent if size > 2 * tokens)
    # Four in each layer, the embedding's, and the output layer's.
    assert large == {(torch.bfloat16, tokens * HIDDEN): 4 * LAYERS + 2}


class NarrowWeights(TorchDispatchMode):
    """The most bytes that bf16 matrices hold at any product."""

    def __init__(self):
        super().__init__()
        self.matrices, self.most = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.default and args[1].dtype == torch.bfloat16:
            if LENGTH not in args[1].shape:
                storage = args[1].untyped_storage()
                self.matrices[id(storage)] = torch.utils.weak.WeakIdRef(storage)
            alive = filter(None, (each() for each in self.matrices.values()))
            self.most = max(self.most, sum(each.nbytes() for each in alive))
        return function(*args, **kwargs or {})


def test_no_more_than_two_blocks_are_held_in_bf16(train, in_step_2):
    seen = in_step_2(watch := NarrowWeights())
    more = {"train.precision": "bf16", "train.activation_checkpointing": True}
    train(8, {"parallel.shard": True, **more})
    block = 2 * sum(weight.numel() for weight in seen["driver"].task.model.blocks[0].parameters())
    assert 0.9 * block < watch.most <= 2 * block


def test_a_dry_run_gives_a_ranks_true_share_and_builds_nothing(train, in_step_2, tmp_path):
    seen = in_step_2(Collectives())
    layout = {"parallel.shard": True, "parallel.tensor": 2, "parallel.shard_ranks": 4}
    layout |= {"model.hidden": 512, "model.layers": 2}
    train(8, layout)
    weights = list(seen["driver"].task.parameters())
    own = sum(weight.to_local().nbytes for weight in weights) / 2**20
    corpus = tmp_path / "c"
    printed = tm.describe_run(
        "lm.llama.Tiny", SMALL | layout | {"data.train": str(corpus)}, ranks=8
    )
    assert f"Parameters: {sum(weight.numel() for weight in weights):,}\n" in printed
    assert f"weights: {own:.1f} MiB\n" in printed and f"optimizer: {2 * own:.1f} MiB\n" in printed
    assert (
        "Tokens: 256, " in printed and "c: weight 1, 2,000 tokens to train on, 0.13 pass" in printed
    )


def test_a_dry_run_refuses_what_training_would(tmp_path):
    corpus = write_corpus(tmp_path / "c", [range(50)] * 40, vocab_size=64)
    flags = [f"--set={key}={value}" for key, value in (SMALL | {"data.train": corpus.path}).items()]
    command = [
        "train",
        "lm.gpt.Tiny",
        "--dry-run",
        "--ranks=2",
        "--set=parallel.shard=true",
        *flags,
    ]
    assert "on 2 ranks (2 sharded), in bf16" in run_cli(*command, "--set=train.device=cuda").stdout
    assert "needs whole weights" in run_cli(*command, "--set=train.optimizer=adafactor").stderr
