import json
import math

import pytest
import torch
from safetensors.torch import load_file
from support import make_corpus, run_cli

import tokenmill as tm
from tokenmill.core.config import from_data
from tokenmill.core.errors import ConfigError
from tokenmill.tasks.task_schedules import TaskSchedule

NAME = "multitask.gpt.Tiny"
MOVING = {"start": {"a": 0.8, "b": 0.2}, "end": {"a": 0.2, "b": 0.8}, "alpha": math.log(2)}
ADAPTIVE = {"kind": "adaptive", "expected": {"a": 0.5, "b": 2.0}}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    texts = [f"line {number} says that this is line {number}" for number in range(400)]
    return {
        "data.train": make_corpus(tmp_path_factory.mktemp("multitask"), texts).path,
        "data.batch_size": 2,
        "model.hidden": 16,
        "model.layers": 1,
        "train.schedule": "constant",
        "train.warmup_steps": 0,
        "train.eval_every": 4,
        "train.eval_batches": 1,
    }


def turns(schedule, steps, seed=0):
    schedule = from_data(TaskSchedule, schedule)
    return "".join(schedule.task_at(["b", "a"], seed, step, {}) for step in range(1, steps + 1))


def test_fixed_schedules():
    assert turns({"kind": "round_robin"}, 5) == "ababa"
    stages = [{"task": "b", "steps": 2}, {"task": "a", "steps": 1}]
    sequential = {"kind": "sequential", "stages": stages}
    assert turns(sequential, 5) == "bbaaa"
    pieces = [{"schedule": x, "steps": 3} for x in (sequential, {"kind": "round_robin"})]
    assert turns({"kind": "piecewise", "stages": pieces}, 8) == "bbaababa"


def test_draws_follow_the_weights_and_the_seed():
    constant = {"kind": "constant", "weights": {"a": 3}}
    assert turns(constant, 4000).count("a") == pytest.approx(3000, abs=100)
    assert turns(constant, 50) == turns(constant, 50) != turns(constant, 50, seed=1)


@pytest.mark.parametrize(
    ("schedule", "a", "b"),
    [
        ({"kind": "exponential", **MOVING}, 0.5, 0.5),
        ({"kind": "sigmoid", **MOVING}, 0.9, 0.6),
        (ADAPTIVE | {"metric": "accuracy"}, 0.05, 0.8),
        (ADAPTIVE | {"metric": "accuracy", "rule": "inverse", "alpha": 2}, 1 / 1.05, 1 / 0.1125),
        (ADAPTIVE, 0.55, 0.05),
    ],
)
def test_lingvos_formulas(schedule, a, b):
    scores = {task: {"accuracy": 0.5, "loss": 1.0} for task in "ab"}
    shares = from_data(TaskSchedule, schedule).shares(["a", "b"], 1, scores)
    assert shares == pytest.approx({"a": a, "b": b})


@pytest.mark.parametrize(
    "change",
    [
        {"theta.ema_decay": 0.9, "theta.noise_scale": 0.01},
        {"task_schedule": {"kind": "adaptive", "expected": {"long": 99, "short": 0.1}}},
    ],
    ids=["exponential", "adaptive"],
)
def test_a_run_shares_its_modules_and_resumes_exactly(small, tmp_path, change):
    for run, steps in (("whole", 16), ("parts", 8), ("parts", 16)):
        tm.run_experiment(NAME, tmp_path / run, small | change | {"train.steps": steps})
    whole, parts = (tmp_path / run / "checkpoints/step-00000016" for run in ("whole", "parts"))
    for path in whole.rglob("*.safetensors"):
        assert path.read_bytes() == (parts / path.relative_to(whole)).read_bytes()
    long, short = (load_file(x / "model.safetensors") for x in (whole, whole / "task-short"))
    assert {key for key in long if not torch.equal(long[key], short[key])} == {
        "norm.weight",
        "norm.bias",
    }
    rows = list(map(json.loads, (tmp_path / "whole/metrics.jsonl").read_text().splitlines()))
    for task, folder in (("long", whole), ("short", whole / "task-short")):
        taken = sum(f"loss/{task}" in row for row in rows if "lr" in row)
        assert load_file(folder / "optimizer.safetensors")["tokens.weight/step"] == taken > 0
    if "task_schedule" in change:  # The long task is past its goal at the first evaluation.
        assert sum("loss/short" in row for row in rows if "lr" in row and row["step"] > 4) >= 10
    assert "valid/short" in run_cli("eval", tmp_path / "whole").stdout
    assert run_cli("generate", tmp_path / "whole", "--prompt", "line").returncode == 0


def test_a_task_has_its_own_rate_and_inherits_the_rest(small):
    changes = {"tasks.short.train.lr": 0, "train.beta1": 0.5, "task_schedule.kind": "round_robin"}
    config = tm.get_experiment(NAME, small | changes)
    assert [(x.train.lr, x.train.beta1) for x in config.inherited().values()] == [
        (2e-3, 0.5),
        (0, 0.5),
    ]
    job = config.prepare()
    table, moved = job.driver.drivers["long"].task.model.tokens.weight, []
    for step, batch in zip((1, 2), job.batches, strict=False):
        before = table.clone()
        job.driver.train_step(batch, step, 2e-3)
        moved.append(not torch.equal(before, table))
    assert moved == [True, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task_schedule.start.lnog": 1}, "Did you mean long"),
        ({"shared.tokens[1]": "short.token"}, r"Did you mean short\.tokens"),
        ({"tasks.short.model.hidden": 8}, "the same sizes"),
        ({"tasks.short.data.train": None}, r"in tasks\.short, data\.train is not set"),
    ],
)
def test_tasks_that_do_not_fit_are_refused(small, change, message):
    with pytest.raises(ConfigError, match=message):
        tm.get_experiment(NAME, small | change).prepare()


def test_a_step_is_traced_to_its_tasks_rows_across_a_change(small, tmp_path):
    other = make_corpus(tmp_path, [f"another line, {number}" for number in range(400)]).path
    keys = small | {"task_schedule.kind": "round_robin", "train.steps": 3}
    tm.run_experiment(NAME, tmp_path / "run", keys)
    keys |= {"train.steps": 4, "tasks.short.train.micro_batch_size": 1}
    tm.run_experiment(NAME, tmp_path / "run", keys)  # Free, as in a run of one task.
    keys |= {"train.steps": 6, "tasks.short.data.train": other}
    tm.run_experiment(NAME, tmp_path / "run", keys, allow_change=True)

    def spans(rows):
        return [[(x.corpus.path, x.document, x.start, x.stop) for x in row] for row in rows]

    tasks = tm.get_experiment(NAME, small).prepare().tasks
    for step, task, turn in [(1, "long", 1), (2, "short", 1), (4, "short", 2), (5, "long", 3)]:
        assert spans(tm.trace(tmp_path / "run", step)) == spans(tasks[task].batches.trace(turn))
    assert tm.trace(tmp_path / "run", 6)[0][0].corpus.path == other
    assert "up to 6" in run_cli("trace", tmp_path / "run", "--step", 7).stderr


def test_another_split_of_a_task_starts_the_search_for_the_best_again(small, tmp_path):
    tm.run_experiment(NAME, tmp_path, small | {"train.steps": 1})
    keys = small | {"train.steps": 2, "data.split": "1,1,0", "train.lr": 9}
    tm.run_experiment(NAME, tmp_path, keys, allow_change=True)
    assert (tmp_path / "best").resolve().name == "step-00000002"


def test_a_glm_among_several_tasks_fills_blanks(small, tmp_path):
    glm = tm.get_experiment("lm.glm.Tiny", small | {"data.seq_length": 40, "train.steps": 2})
    tm.run_experiment(tm.MultiTask(tasks={"a": glm, "b": glm}, train=glm.train), tmp_path)
    filled = tm.generate(tmp_path, "line [MASK] says", max_new_tokens=2)
    assert filled.endswith(" says") and "[MASK]" not in filled
