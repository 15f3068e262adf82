"""Every layout trains as one process does. Importing torch is slow, so cases share a launch."""

import json
import math
import os
import random
import runpy
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_transformers as tiny
import torch
from support import FROZEN, make_corpus, write_corpus, write_jsonl

import tokenmill as tm
from tokenmill.core.errors import DataError
from tokenmill.decoding.generation import generate
from tokenmill.models.storage import read_tensors
from tokenmill.runs.checksums import listed_files
from tokenmill.runs.folder import RunFolder
from tokenmill.train.experiment import recorded_experiment

WORKER = Path(__file__).with_name("rank_worker.py")
ENV = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
SMALL = {"data.split": "8,1,1", "data.seq_length": 24, "data.batch_size": 4, "model.hidden": 16}
SMALL |= {"model.layers": 1, "train.precision": "fp32", "train.eval_batches": 2}
SMALL |= {"train.steps": 50, "train.decay_steps": 50, "train.warmup_steps": 2}
SMALL |= {"data.eval_batch_size": 3, "model.vocab_size": 1001, "train.checkpoint_every": 20}
SHORT = {"train.steps": 10, "train.checkpoint_every": 5}
QWEN = {"model.qk_norm": True, "model.kv_heads": 2, "model.tie_embeddings": False}
MODELS = {
    "glm": {},  # Its rows have unequal numbers of targets.
    "gpt": {**SHORT, "train.micro_batch_size": 1, "train.freeze": "positions", "train.l2": 0.01},
    "llama": {**SHORT, **QWEN, "train.activation_checkpointing": True},
    "fast": {**SHORT, "model.heads": 2, "train.eval_every": 5, "train.benchmarks": "{questions}"},
    "xl": SHORT,
    "lstm": {**SHORT, "train.optimizer": "sgd", "train.lr": 0.1},
}
SHARD, TENSOR = {"parallel.shard": True}, {"parallel.tensor": 2}
TWO = {"ddp": {}, "shard": SHARD, "tensor": TENSOR}
FOUR = {"shard-tensor": SHARD | TENSOR, "ddp-tensor": TENSOR}
FOUR["hybrid"] = {**SHARD, "parallel.shard_ranks": 2}
LAYOUTS = TWO | FOUR
CASES = [(family, layout) for family in MODELS for layout in TWO]
CASES += [
    ("glm", "shard-tensor"),
    ("llama", "shard-tensor"),
    ("fast", "shard-tensor"),
    ("xl", "ddp-tensor"),
    ("gpt", "hybrid"),
]
# Over 50 steps, as GLM is in every layout, and with moving averages.
LONG = {"train.steps": 50, "train.checkpoint_every": 20, "theta.ema_decay": 0.9}
LONG_CASES = {"gpt": TENSOR, "llama": SHARD, "xl": SHARD, "lstm": SHARD}
# Each is laid over a stored run of Transformer-XL in fp16 with averaged weights.
STORED = {"ddp": {}, "shard": SHARD}
OTHER_CASES = [("tasks", "ddp"), ("images", "shard"), ("images", "tensor")]
OTHER_CASES += [(name, x) for name in ("mixtral", "gemma2", "bert", "t5") for x in ("ddp", "shard")]
OTHER_CASES += [("translation", "ddp"), ("translation", "shard")]
TRANSFORMERS = {
    "mixtral": {"data.packing": "whole", "train.activation_checkpointing": True},
    "gemma2": {"model.lora.rank": 2},
    "bert": {},
    "t5": {"train.micro_batch_size": 1},
}
REFUSED = {
    "heads": ({"model.heads": 1, **TENSOR}, "model.heads (1). Set parallel.tensor to one of: 1."),
    "batch": ({"data.batch_size": 5}, "Set batch_size to 4 or 6."),
    "ranks": ({"parallel.tensor": 4}, "ranks (2). Set parallel.tensor to one of: 1, 2."),
    "noise": ({"theta.noise_scale": 0.1, **SHARD}, "theta.noise_scale needs whole weights"),
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


class Runs:
    def __init__(self, root):
        self.root, self.printed, draw = root, {}, random.Random(0)
        words = ["the", "mill", "stands", "by", "a", "river.", "its", "wheel", "turns!"]
        texts = [" ".join(draw.choices(words, k=draw.randint(5, 40))) for _ in range(100)]
        self.corpus = make_corpus(root, texts).path
        self.questions = write_jsonl(root / "questions.jsonl", [f"{x[:50]}x" for x in texts])

    def case(self, family, folder, more=(), **faults):
        settings = {**SMALL, "data.train": str(self.corpus), **MODELS[family], **dict(more)}
        if "train.benchmarks" in settings:
            settings["train.benchmarks"] = f"lambada={self.questions}"
        folder = str(self.root / folder)
        return {"name": f"lm.{family}.Tiny", "folder": folder, "settings": settings, **faults}

    def alone(self, *args):
        case = self.case(*args)
        tm.run_experiment(case["name"], case["folder"], case["settings"])

    def cut(self, source, target):
        """A copy of a run, as it was at its first checkpoint."""
        checkpoints = RunFolder(shutil.copytree(self.root / source, self.root / target)).checkpoints
        for step in checkpoints.steps()[1:]:
            shutil.rmtree(checkpoints.folder(step))

    def launch(self, size, cases):
        (plan := self.root / "cases.json").write_text(json.dumps(cases))
        env = {**ENV, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        command = [sys.executable, WORKER, plan]
        ranks = [
            subprocess.Popen(
                command,
                env={**env, "WORLD_SIZE": str(size), "RANK": str(rank)},
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in range(size)
        ]
        try:
            for rank in ranks:
                for line in rank.communicate(timeout=400)[0].splitlines():
                    name, _, message = line.partition(": ")
                    self.printed.setdefault(name, []).append(message)
        finally:
            for rank in ranks:
                rank.kill()

    def numbers(self, folder):
        lines = map(json.loads, (self.root / folder / "metrics.jsonl").read_text().splitlines())
        return [
            (
                (line["step"], line.get("set"), key),
                math.log(value) if key == "perplexity" else value,
            )
            for line in lines
            for key, value in line.items()
            if (
                key.startswith(("loss", "grad_norm", "penalty", "bits_per_byte", "tokens"))
                and key != "tokens_per_second"
            )
            or (key == "perplexity" and "acc" in line)
        ]

    def assert_same(self, folder, reference):
        assert folder not in self.printed
        found, wanted = self.numbers(folder), self.numbers(reference)
        assert len(found) == len(wanted) > 0
        assert dict(found) == pytest.approx(dict(wanted), abs=1e-4)


def other_kinds(runs):
    draw = random.Random(0)
    for part, count in (("train", 40), ("t10k", 9)):  # The last test batch has one row.
        images = struct.pack(">4I", 0x803, count, 8, 8) + draw.randbytes(count * 64)
        labels = struct.pack(">2I", 0x801, count) + bytes(n % 8 for n in range(count))
        (runs.root / f"{part}-images-idx3-ubyte").write_bytes(images)
        (runs.root / f"{part}-labels-idx1-ubyte").write_bytes(labels)
    images = {"data.train": str(runs.root), "data.batch_size": 8, "model.input_shape": [1, 8, 8]}
    images |= {"model.layers[2].outputs": 16, "train.precision": "fp32", "train.steps": 6}
    images |= {f"model.layers[{n}].layers[2].rate": 0.0 for n in (0, 1)}
    tasks = runs.case("xl", "")["settings"] | {"train.freeze": "positions"}
    kinds = {"images": ("image.mnist.LeNet5", images), "tasks": ("multitask.gpt.Tiny", tasks)}
    plain = {key: x for key, x in SMALL.items() if not key.startswith("model.")}
    plain |= {"train.steps": 4, "train.lr": 1e-3}
    for name, more in TRANSFORMERS.items():
        kind, folder = tiny.MODELS[name][0], runs.root / "bases"
        corpus = make_corpus(folder, tiny.sentences(), name, tiny.tokenizer_of(kind)).path
        base = tiny.saved_model(folder, name, output_router_logits=False)
        given = {"data.train": corpus, "model.init_from": str(base)}
        kinds[name] = f"lm.hf.{kind}", plain | given | more
    (pairs := runs.root / "pairs.tsv").write_text("".join(f"{x}\t{x}\n" for x in tiny.sentences()))
    still = ("encoder[1]", "decoder[1]", "decoder[4]")
    translation = {f"model.{layer}.rate": 0.0 for layer in still} | {"data.train": str(pairs)}
    translation |= {"train.steps": 3, "train.precision": "fp32", "train.epsilon": 1e-4}
    return kinds | {"translation": ("mt.lstm.Tiny", translation)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    runs = Runs(tmp_path_factory.mktemp("runs"))
    for family in MODELS:
        runs.alone(family, family)
    runs.alone("gpt", "gpt-8", {"data.batch_size": 8})  # Two micro-batches on each of four ranks.
    for family in LONG_CASES:
        runs.alone(family, f"{family}-long", LONG)

    masks = [[0] * 23 + [int(n % 6 == 0)] for n in range(60)]
    path = write_corpus(runs.root / "few", [range(24)] * 60, vocab_size=50, masks=masks).path
    sparse = {"data.train": path, "data.split": "1,0,0"}
    runs.alone("gpt", "sparse", sparse)
    others = other_kinds(runs)
    for name, (experiment, settings) in others.items():
        tm.run_experiment(experiment, runs.root / name, settings)

    def cases(layouts):
        return [runs.case(f, f"{f}-{x}", LAYOUTS[x]) for f, x in CASES if x in layouts]

    for layout in LAYOUTS:
        runs.cut("xl", f"from-one-{layout}")
    two = cases(TWO) + [runs.case("xl", f"from-one-{x}", TWO[x]) for x in TWO]
    two += [runs.case("gpt", f"sparse-{x}", sparse | TWO[x]) for x in TWO]
    two += [runs.case(f, f"{f}-long-ranks", LONG | x) for f, x in LONG_CASES.items()]
    two.append(runs.case("llama", "compiled", {**SHARD, "train.compile": True}))
    two.append(runs.case("llama", "bf16", {**SHARD, "train.precision": "bf16"}))
    two += [runs.case("glm", name, more) for name, (more, _) in REFUSED.items()]
    two += [runs.case("xl", "stopped", SHARD, signal=3), runs.case("xl", "stopped", TENSOR)]
    for name, layout in OTHER_CASES:
        experiment, settings = others[name]
        folder = str(runs.root / f"{name}-{layout}")
        two.append({"name": experiment, "folder": folder, "settings": settings | TWO[layout]})
    for layout, more in STORED.items():
        folder = str(shutil.copytree(FROZEN / "run-v1-resumable", runs.root / f"stored-{layout}"))
        two.append({"name": None, "folder": folder, "settings": {"train.steps": 4, **more}})
    dropout = {"model.dropout": 0.2, "train.precision": "bf16", **TENSOR}
    two.append(runs.case("xl", "dropout", dropout))
    two.append({"routed": str(runs.corpus), "folder": str(runs.root / "routed-ddp")})
    runs.launch(2, [*two, runs.case("xl", "killed", TENSOR, kill=10)])
    four = cases(FOUR) + [runs.case("xl", f"from-one-{x}", FOUR[x]) for x in FOUR]
    four.append(runs.case("gpt", "gpt-8-hybrid", {"data.batch_size": 8, **FOUR["hybrid"]}))
    runs.launch(4, [*four, runs.case("xl", "failed", SHARD | TENSOR, error=7)])
    yield runs
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_a_layout_logs_the_numbers_of_one_process_and_goes_on_as_one(runs, family, layout):
    runs.assert_same(f"{family}-{layout}", family)
    runs.cut(f"{family}-{layout}", cut := f"{family}-{layout}-cut")
    runs.alone(family, cut)
    runs.assert_same(cut, family)


@pytest.mark.parametrize("family", LONG_CASES)
def test_split_weights_and_their_averages_stay_those_of_one_process(runs, family):
    runs.assert_same(f"{family}-long-ranks", f"{family}-long")
    runs.cut(f"{family}-long-ranks", cut := f"{family}-long-cut")
    runs.alone(family, cut, LONG)
    runs.assert_same(cut, f"{family}-long")


def test_groups_of_shards_accumulate_micro_batches(runs):
    runs.assert_same("gpt-8-hybrid", "gpt-8")


def test_sharded_ranks_compile_and_compute_in_bf16(runs):
    runs.assert_same("compiled", "llama")
    found, plain = (dict(runs.numbers(name))[10, "valid", "loss"] for name in ("bf16", "llama"))
    assert found != plain and found == pytest.approx(plain, abs=0.01)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_of_one_process_goes_on_in_any_layout(runs, layout):
    runs.assert_same(f"from-one-{layout}", "xl")


@pytest.mark.parametrize(("name", "layout"), OTHER_CASES)
def test_classifiers_and_runs_of_several_tasks_match_one_process(runs, name, layout):
    runs.assert_same(f"{name}-{layout}", name)


def test_a_model_that_leaves_weights_unused_matches_one_process(runs):
    runpy.run_path(str(WORKER))["train_routed"](str(runs.corpus), runs.root / "routed")
    runs.assert_same("routed-ddp", "routed")
    paths = (RunFolder(runs.root / name).newest_checkpoint() for name in ("routed-ddp", "routed"))
    torch.testing.assert_close(*(read_tensors(path / "model.safetensors") for path in paths))


@pytest.mark.parametrize("layout", STORED)
def test_a_stored_run_of_one_process_goes_on(runs, layout, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FROZEN / "run-v1-resumable", tmp_path / "alone"))
    stored, settings = recorded_experiment(RunFolder("run").read_record()), STORED[layout]
    tm.run_experiment(stored, "run", {"train.steps": 4, **settings}, allow_change=True)
    found, wanted = runs.numbers(f"stored-{layout}/run"), runs.numbers(tmp_path / "alone/run")
    assert dict(found) == pytest.approx(dict(wanted), abs=5e-3)  # In fp16.


def test_tensor_parallel_ranks_learn_with_dropout_in_bf16(runs):
    found, plain = (dict(runs.numbers(name))[10, "valid", "loss"] for name in ("dropout", "xl"))
    assert found != plain
    assert found == pytest.approx(plain, abs=0.1)


@pytest.mark.parametrize("name", REFUSED)
def test_a_layout_that_cannot_work_is_refused_once_before_anything_is_written(runs, name):
    (message,) = runs.printed[name]
    assert REFUSED[name][1] in message
    assert not (runs.root / name).exists()


def test_a_signal_to_one_rank_saves_and_ends_all(runs):
    assert runs.printed.pop("stopped") == ["143", "143"]
    assert RunFolder(runs.root / "stopped").checkpoints.steps() == [3, 5, 10]
    runs.assert_same("stopped", "xl")


def test_a_run_killed_while_two_ranks_save_goes_on_as_one_process(runs):
    (message,) = runs.printed.pop("killed")
    assert "lost contact" in message
    assert RunFolder(runs.root / "killed").checkpoints.steps() == [5]
    runs.alone("xl", "killed")
    runs.assert_same("killed", "xl")


def test_an_error_on_one_rank_ends_all(runs):
    # A rank that outlives the store, which rank 0 hosts here, cannot tell that another has spoken.
    messages = [each for each in runs.printed.pop("failed") if "lost contact" not in each]
    assert messages == ["only rank 1 fails."]
    assert RunFolder(runs.root / "failed").checkpoints.steps() == [5]


def test_a_run_of_several_ranks_is_loaded_scored_traced_and_exported(runs):
    one, four = runs.root / "llama", runs.root / "llama-shard-tensor"
    weights = [tm.load_model(run).state_dict() for run in (four, one)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    scores = [tm.evaluate_run(run)[0].scores["valid"]["loss"] for run in (four, one)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    assert repr(tm.trace(four, 3)) == repr(tm.trace(one, 3))
    exported = tm.load_model(tm.export(four, runs.root / "export"))
    torch.testing.assert_close(exported.state_dict(), weights[0], atol=0, rtol=0)
    assert generate(four, "the mill", temperature=0, max_new_tokens=2).startswith("the mill")


def test_pieces_that_do_not_fit_are_refused(runs):
    runs.cut("gpt-tensor", "damaged")
    index = RunFolder(runs.root / "damaged").newest_checkpoint() / "model.pieces" / "index.json"
    index.write_text(index.read_text().replace("501", "500"))
    with pytest.raises(DataError, match=r"index\.json is damaged: it fails its checksum"):
        tm.load_model(runs.root / "damaged")
    for name in ("state.json", "checksums.json"):  # The model alone, which has no list.
        (index.parents[1] / name).unlink()
    with pytest.raises(DataError, match=r"pieces of tokens\.weight do not fit"):
        tm.load_model(runs.root / "damaged")


@pytest.mark.parametrize("layout", ["xl-shard", "xl-ddp-tensor", "tasks-ddp"])
def test_every_file_that_ranks_saved_is_listed_and_missed(runs, layout):
    folder = RunFolder(runs.root / layout).newest_checkpoint()
    found = {x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()}
    assert found - {"checksums.json"} == listed_files(folder).keys()
    assert "model.pieces/rank-00001.safetensors" in found
    for path in folder.rglob("*.pieces/*"):
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        with pytest.raises(DataError, match=f"{path} is damaged.*before, .*step-00000005"):
            read_tensors(path.parent.with_suffix(".safetensors"))
        path.write_bytes(content)


@pytest.mark.parametrize("layout", TWO)
def test_ranks_skip_the_steps_without_targets_that_one_process_skips(runs, layout):
    runs.assert_same(f"sparse-{layout}", "sparse")
    assert 0 < [value for _, value in runs.numbers("sparse")].count(None) < 10


def test_torchrun_trains_and_only_one_rank_speaks(runs):
    case = runs.case("xl", "torchrun", TENSOR)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "tokenmill"]
    command += ["train", case["name"], "--run-dir", case["folder"]]
    for key, value in case["settings"].items():
        command += ["--set", f"{key}={value}"]
    done = subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("On 2 ranks") == done.stderr.count("Saved ") == 1
    runs.assert_same("torchrun", "xl")
