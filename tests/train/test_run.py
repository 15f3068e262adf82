import json
import math
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time

import pytest
import torch
from support import make_corpus, numbers_tokenizer, run_cli, write_corpus

from tokenmill import load_model
from tokenmill.cli.main import main
from tokenmill.decoding.generation import generate
from tokenmill.runs.folder import RunFolder
from tokenmill.tokenizers.loading import load_tokenizer

SENTENCE = "7 21 3 40 12 9 7 33 18"
SMALL = [
    "data.split=8,2,0",
    "data.seq_length=16",
    "data.batch_size=4",
    "model.layers=1",
    "model.hidden=32",
    "model.dropout=0.1",
    "train.precision=fp32",
    "train.steps=6",
    "train.eval_every=3",
    "train.eval_batches=2",
    "train.checkpoint_every=2",
    "train.keep_best=false",
]


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Only then does torch repeat its arithmetic bit for bit."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def id_corpus(prefix, seed=0, vocab_size=50, documents=60):
    draw = random.Random(seed)
    ids = [draw.choices(range(50), k=30) for _ in range(documents)]
    write_corpus(prefix, ids, vocab_size=vocab_size)
    return prefix


@pytest.fixture
def corpus(tmp_path):
    return id_corpus(tmp_path / "web")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def command(corpus, run, *extra):
    settings = [f"data.train={corpus}", *SMALL, *extra]
    flags = [item if item.startswith("--") else f"--set={item}" for item in settings]
    return ["train", "lm.gpt.Tiny", "--run-dir", str(run), *flags]


def train(corpus, run, *extra, code=0):
    result = run_cli(*command(corpus, run, *extra))
    assert result.returncode == code, result.stderr
    return result.stderr


def lines(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def history(run):
    return [(line["step"], line.get("set"), line["loss"], line.get("lr")) for line in lines(run)]


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def board(run, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(run)).Reload().Scalars(tag)]


def test_a_run_learns_and_its_folder_alone_generates(tmp_path, run):
    corpus = tmp_path / "text" / "web"
    corpus.parent.mkdir()
    write_corpus(corpus, [[*map(int, SENTENCE.split()), 0]] * 200, vocab_size=50, eod=0)
    often = ["train.eval_every=75", "train.checkpoint_every=30"]
    train(corpus, run, "train.steps=150", "train.lr=0.01", *often)
    steps = [line for line in lines(run) if "lr" in line]
    assert [line["step"] for line in steps] == list(range(1, 151))
    assert all(line["tokens_per_second"] > 0 for line in steps)
    assert steps[0]["loss"] == pytest.approx(math.log(50), abs=0.3)
    scores = [line for line in lines(run) if "lr" not in line]
    assert [(line["step"], line["set"]) for line in scores] == [(75, "valid"), (150, "valid")]
    assert scores[-1]["loss"] < 0.5
    assert RunFolder(run).checkpoints.steps() == [90, 120, 150]
    assert json.loads((run / "config.json").read_text())["config"]["model"]["inner"] == 128

    shutil.rmtree(tmp_path / "text")
    result = run_cli("generate", str(run), "--prompt", "7 21", "--temperature", "0")
    assert result.stdout == SENTENCE + "\n"
    samples = [generate(run, "7", temperature=5, seed=seed) for seed in (1, 2, 1)]
    assert samples[0] == samples[2] != samples[1]
    long_prompt = f"{SENTENCE} 0 " * 9 + "7 21"
    assert generate(run, long_prompt, max_new_tokens=2, top_k=1) == long_prompt + " 3 40"
    model = load_model(run)
    ids = load_tokenizer(run / "tokenizer").encode(SENTENCE)[:8]
    assert not model.training
    assert model(torch.tensor([ids]))[0, 2:-1].argmax(1).tolist() == ids[3:]


def test_a_run_killed_again_and_again_logs_the_unbroken_losses(corpus, run, tmp_path):
    extra = ["train.steps=70", "train.micro_batch_size=3", "train.checkpoint_every=7"]
    train(corpus, tmp_path / "unbroken", *extra, "train.log_every=1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "tokenmill.experiments.language_models",
            "torch._dynamo",
            "numba",
            "tensorboard.summary.writer.record_writer",
        ]
    )
    checkpoints = RunFolder(run).checkpoints

    def logged(count):
        return lambda: (run / "metrics.jsonl").read_bytes().count(b"\n") >= count

    def saving(name):
        return lambda: any(checkpoints.root.glob(f".step-*/{name}"))

    moments = [
        (run / "metrics.jsonl").exists,
        logged(4),
        logged(16),
        saving("*"),
        saving("model.safetensors"),
        logged(40),
    ]
    for has_come in moments:
        arguments = command(corpus, run, *extra, "train.log_every=1")
        process = context.Process(target=main, args=(arguments,))
        process.start()
        while process.is_alive():
            try:
                if has_come():
                    break
            except FileNotFoundError:  # A folder was renamed while we looked.
                pass
            time.sleep(0.0002)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert "Resuming after step" in train(corpus, run, *extra, "train.log_every=1")
    assert history(run) == history(tmp_path / "unbroken")
    assert board(run, "train/loss") == board(tmp_path / "unbroken", "train/loss")
    assert sorted(os.listdir(checkpoints.root)) == [f"step-{n:08d}" for n in (56, 63, 70)]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_half_saved_checkpoint_and_a_torn_line_are_written_over(corpus, run, precision):
    train(corpus, run, f"train.precision={precision}")
    unbroken, last = history(run), run / "checkpoints" / "step-00000006"
    saved = contents(last)
    (last.rename(last.with_name(".step-00000006.partial")) / "state.json").unlink()
    os.truncate(run / "metrics.jsonl", (run / "metrics.jsonl").stat().st_size - 9)
    train(corpus, run, f"train.precision={precision}")
    assert history(run) == unbroken
    assert contents(last) == saved


def test_a_finished_run_is_left_alone(corpus, run):
    train(corpus, run)
    before = contents(run)
    assert "at step 6 already" in train(corpus, run)
    assert contents(run) == before


def test_steps_intervals_micro_batch_and_the_corpus_path_change_freely(corpus, run, tmp_path):
    train(corpus, run)
    free = ["train.steps=20", "train.micro_batch_size=1", "train.checkpoint_every=0"]
    free += ["checks.numerics=true", "data.prefetch=2"]
    train(id_corpus(tmp_path / "moved"), run, *free, "train.eval_every=0")
    assert [line["step"] for line in lines(run) if "lr" in line] == list(range(1, 21))


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("train.lr=0.5", "train.lr: 0.002 -> 0.5"),
        ("train.warmup_steps=3", "train.warmup_steps: 0 -> 3"),
        ("data.batch_size=2", "data.batch_size: 4 -> 2"),
    ],
)
def test_another_change_must_be_allowed(corpus, run, change, shown):
    train(corpus, run)
    before = contents(run)
    message = train(corpus, run, "train.steps=8", change, code=2)
    assert shown in message and "--allow-change" in message
    assert contents(run) == before
    message = train(corpus, run, "train.steps=8", change, "--allow-change")
    assert shown in message
    assert lines(run)[-1]["step"] == 8
    train(corpus, run, "train.steps=9", change)


def test_other_data_shapes_and_tokenizers_are_noticed(corpus, run, tmp_path):
    train(corpus, run)
    assert "its content" in train(id_corpus(tmp_path / "other", seed=1), run, code=2)
    assert "another shape" in train(corpus, run, "model.hidden=16", "--allow-change", code=1)
    wider = id_corpus(tmp_path / "wider", vocab_size=60)
    assert "another tokenizer" in train(wider, run, "--allow-change", code=2)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.stpes=3", "Did you mean train.steps"),
        ("train.steps=0", "train.steps is 0"),
        ("model.heads=5", "one of 1, 2, 4, 8, 16, 32"),
        ("model.max_positions=8", "beyond model.max_positions"),
        ("model.vocab_size=10", "less than the vocabulary"),
        ("data.train=none", "data.train is not set"),
        ("data.split=9998,1,1", "empty"),
        ("data.split=0,1,0", "nothing to train on"),
        ("data.seq_length=500", "tokens"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_is_written(corpus, run, setting, message):
    result = run_cli(*command(corpus, run, setting))
    assert result.returncode in (1, 2)
    assert message in result.stderr
    assert not run.exists()


def test_a_bare_pair_needs_its_vocabulary_size(tmp_path, run):
    corpus = tmp_path / "bare"
    for suffix in (".bin", ".idx"):
        shutil.copy(f"{id_corpus(tmp_path / 'web')}{suffix}", f"{corpus}{suffix}")
    assert "--set model.vocab_size=" in train(corpus, run, code=2)
    assert "beyond the model's vocabulary of 49" in train(
        corpus, run, "model.vocab_size=49", code=1
    )
    assert not run.exists()
    train(corpus, run, "model.vocab_size=50", "data.split=1,0,0")
    assert all("lr" in line for line in lines(run))
    assert "--tokenizer" in run_cli("generate", str(run), "--prompt", "a").stderr


def test_a_busy_or_foreign_folder_and_several_ranks_are_refused(corpus, run, monkeypatch):
    with RunFolder(run).locked():
        assert "another process is training" in train(corpus, run, code=1)
    (run / "metrics.jsonl").write_text("someone else's")
    assert "not a run" in train(corpus, run, code=2)
    assert "not a run folder" in run_cli("generate", str(run), "--prompt", "a").stderr
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert "Start them with torchrun" in train(corpus, run, code=2)


def test_a_diverging_run_stops_before_it_saves(corpus, run):
    message = train(corpus, run, "train.lr=1e30", code=1)
    assert "diverged at step 2" in message
    assert message.endswith(f"tokenmill trace {run} --step 2\n")
    assert "web.jsonl" in run_cli("trace", run, "--step", 2).stdout
    assert RunFolder(run).checkpoints.steps() == []


def test_eval_scores_and_decodes_from_another_folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(id_corpus(tmp_path / "web").name, run)
    monkeypatch.chdir(run)
    result = run_cli("eval", ".", "--follow", "--json", "--prompt", "7 21", "--temperature", 0)
    found = [json.loads(line) for line in result.stdout.splitlines()]
    assert [each["step"] for each in found] == [2, 4, 6], result.stderr
    loss = [line["loss"] for line in lines(run) if line.get("set") == "valid"][-1]
    scores = found[-1]["scores"]["valid"]
    assert (scores["loss"], scores["perplexity"]) == (loss, math.exp(loss))
    assert found[-1]["outputs"] == [["7 21", generate(run, "7 21", temperature=0)]]
    assert f"step 6  valid loss {loss:.5g}" in run_cli("eval", ".").stdout
    id_corpus(tmp_path / "web", seed=1)
    assert "no longer the data" in run_cli("eval", ".").stderr


def test_a_checkpoint_that_does_not_fit_harms_no_earlier_one(corpus, run):
    train(corpus, run)
    before, limits = contents(run / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (80_000, limits[1]))  # The model fits; Adam does not.
    try:
        result = run_cli(*command(corpus, run, "train.steps=8"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.returncode == 1
    assert "optimizer.safetensors: the file size limit" in result.stderr
    assert contents(run / "checkpoints") == before
    assert "Resuming after step 6" in train(corpus, run, "train.steps=8")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named(corpus, run):
    train(corpus, run)
    (run / ".config.json.partial").symlink_to("/dev/full")
    assert "the disk is full. Free some space" in train(corpus, run, "train.steps=8", code=1)
    train(corpus, run, "train.steps=8")


def test_generation_stops_at_the_end_token_that_the_corpus_was_built_with(tmp_path, run):
    tokenizer = numbers_tokenizer(50, eod=0)
    corpus = make_corpus(tmp_path, [SENTENCE] * 200, tokenizer=tokenizer, eod_token="49")
    train(
        corpus.path,
        run,
        "train.steps=150",
        "train.lr=0.01",
        "train.checkpoint_every=0",
        "train.eval_every=0",
    )
    assert generate(run, "7 21", temperature=0) == SENTENCE


def test_a_model_too_large_for_memory_names_the_keys(corpus, run):
    assert "does not fit in memory" in train(corpus, run, f"model.inner={2**44}", code=1)
