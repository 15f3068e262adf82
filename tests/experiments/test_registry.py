import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import TOKENMILL, make_corpus, run_cli, write_corpus

import tokenmill as tm
from tokenmill import load_model
from tokenmill.core.config import from_data, to_data
from tokenmill.core.config_text import parse_overrides, read_overrides, to_text
from tokenmill.core.errors import ConfigError
from tokenmill.core.overrides import override
from tokenmill.experiments import lingvo_keys, registry
from tokenmill.experiments.registry import experiment, experiment_names, get_experiment
from tokenmill.models.base import LanguageModelConfig

NAMES = experiment_names()


@pytest.fixture
def own_registry(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", NAMES)
def test_every_experiment_builds_and_survives_json_and_text(name):
    config = get_experiment(name)
    assert from_data(type(config), to_data(config)) == config
    assert override(config, parse_overrides(to_text(config))) == config
    assert registry.summary(name)
    if name.startswith(("lm.hf.", "tune.")):  # Their model is the one that they are given.
        with pytest.raises(tm.TokenmillError, match=r"model\.init_from is not set"):
            config.prepare()
        return
    for task in getattr(config, "tasks", {"only": config}).values():
        model = override(task, {"model.vocab_size": 99}).model if "mt." in name else task.model
        if isinstance(model, LanguageModelConfig):
            model = model.resolved(vocab_size=99, seq_length=task.data.seq_length)
        with torch.device("meta"):
            assert sum(weight.numel() for weight in model.build().parameters()) > 10_000


def test_derived_values_follow_overrides_unless_set():
    def shown(*changes):
        return run_cli("experiments", "lm.gpt.Tiny", *(f"--set={x}" for x in changes)).stdout

    text = shown("model.hidden=64", "train.steps=200")
    assert "# model.inner : 256\n" in text
    assert "# train.warmup_steps : 10\n" in text
    assert "# model.vocab_size" not in text
    text = shown("model.hidden=64", "model.inner=8")
    assert "\nmodel.inner : 8\n" in text
    assert "# model.inner" not in text


def test_unknown_and_duplicate_names_are_refused():
    with pytest.raises(ConfigError, match=r"Did you mean lm\.gpt\.Tiny"):
        get_experiment("lm.gpt.tiny")
    with pytest.raises(ConfigError, match="already"):
        experiment("lm.gpt.Tiny")(lambda: None)


def test_the_command_lists_and_compares():
    assert [line.split()[0] for line in run_cli("experiments").stdout.splitlines()] == NAMES
    text = run_cli("experiments", "lm.gpt.Tiny", "--diff", "lm.gpt.Small").stdout
    assert "model.hidden: 128 -> 768" in text
    assert "seed" not in text


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("lm.gpt.Tiny", ["data.train=a;b 'c' \x1b[0m \\d 中", "train.clip_norm=none"]),
        ("image.mnist.LeNet5", ["model.layers.length=2", "model.layers[0].init.scale=2"]),
        ("image.mnist.LeNet5", ['model.layers[3]={"kind": "dropout", "name": "d", "rate": 0.5}']),
        ("multitask.gpt.Tiny", ["task_schedule.kind=round_robin", "shared.blocks=[]"]),
    ],
)
def test_what_is_shown_loads_back(tmp_path, name, changes):
    done = run_cli("experiments", name, *(f"--set={change}" for change in changes))
    (tmp_path / "params.txt").write_text(done.stdout)
    loaded = get_experiment(name, read_overrides(tmp_path / "params.txt"))
    assert loaded == get_experiment(name, changes) != get_experiment(name)


def test_lingvos_flags_and_keys_work():
    text = run_cli(
        "experiments",
        "--model=image.mnist.LeNet5",
        "--model_params_override=task.train.learning_rate:0.01;task.train.max_steps:7;seed:1",
        "--set=seed=2",
        "--enable_asserts=false",
        "--enable_check_numerics",
    ).stdout
    assert {"train.lr : 0.01", "train.steps : 7", "seed : 2"} <= set(text.splitlines())
    assert "checks.asserts : false\nchecks.numerics : true" in text
    assert set(lingvo_keys._SAME.values()) <= {line.split(" ")[0] for line in text.splitlines()}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model_params_override=input.bucket_batch_limit:[8,4]"], "Set data.batch_size"),
        (["--model_params_override=seed:1", "--model_params_file_override=f"], "not allowed"),
        (["--model_params_file_override=absent.txt"], "absent.txt"),
        (["--set-file=absent.txt"], "absent.txt"),
        (["--enable_asserts=0"], "true or false"),
        (["--dataset=Dev"], "no data set 'Dev'"),
        (["--import=no_such_module"], "no module no_such_module"),
        (["--import=no/such.py"], "not a .py file"),
        (["--model=lm.gpt.Small"], "Give one"),
    ],
)
def test_a_wrong_flag_is_refused(own_registry, flags, message):
    done = run_cli("train", "lm.gpt.Tiny", "--logdir=run", *flags)
    assert done.returncode != 0
    assert message in done.stderr
    assert not Path("run").exists()


def test_a_file_named_like_a_standard_module_does_not_replace_it(own_registry):
    Path("json.py").write_text("import tokenmill as tm\ntm.experiment('a.b.C')(lambda: 3)")
    registry.import_modules(["json.py", "./json.py"])
    assert sys.modules["json"] is json
    with pytest.raises(ConfigError, match="returns int"):
        get_experiment("a.b.C")


def test_the_files_in_the_docs_train(own_registry):
    page = (Path(__file__).parents[2] / "docs" / "reference" / "experiments.md").read_text()
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.DOTALL):
        Path(name).write_text(code)
    for name in ("web", "code"):
        write_corpus(Path(name).absolute(), [[n % 7 + 1] * 50 + [0] for n in range(200)], 9, eod=0)

    def train(name, *flags):
        done = run_cli("train", name, "--run-dir", name, *flags)
        assert done.returncode == 0, done.stderr
        lines = Path(name, "metrics.jsonl").read_text().splitlines()
        return json.loads(Path(name, "config.json").read_text())["config"], json.loads(lines[-1])

    small = ["--set=train.steps=2", "--set=data.batch_size=2", "--set=train.eval_batches=1"]
    config, _ = train("lm.mine.Wide", "--import=mine.py", "--dataset=Code", *small)
    assert (config["data"]["seq_length"], config["model"]["inner"]) == (64, 1024)
    config, _ = train(
        "multitask.mine.WebAndCode", "--import=mine", *small[:2], "--set=model.hidden=8"
    )
    assert config["tasks"]["code"]["data"]["train"] == "code"
    assert train("toy.bigram.Web", "--import=bigram.py")[1]["loss"] < 0.4
    assert "Data sets: Web, Code." in run_cli("experiments").stdout

    export = ["export", "toy.bigram.Web", "--output=out"]  # In a process without the class.
    subprocess.run([*TOKENMILL, *export, "--import=bigram.py"], check=True)
    assert load_model("out").weight[1:8].argmax(1).tolist() == [1, 2, 3, 4, 5, 6, 7]
    config = Path("out/model.json")
    config.write_text(config.read_text().replace('"Bigrams"', '"Trigrams"'))
    assert "pass --import FILE" in run_cli("generate", "out", "--prompt=a").stderr


@pytest.mark.parametrize("command", [["generate", "--prompt=a"], ["eval"]], ids=str)
def test_commands_that_load_a_run_import_first(own_registry, command):
    assert "no module absent" in run_cli(*command, "run", "--import=absent").stderr


def test_a_new_process_branches_a_run_without_its_experiments_name(tmp_path):
    corpus = make_corpus(tmp_path, ["the mill turns " * 30] * 40).path
    given = {"data.train": corpus, "data.seq_length": 8, "model.hidden": 16, "train.steps": 1}
    tm.run_experiment("lm.gpt.Tiny", tmp_path / "first", given | {"data.split": "1,0,0"})
    flags = ["--from", tmp_path / "first", "--run-dir", tmp_path / "next", "--set", "train.steps=2"]
    subprocess.run([*TOKENMILL, "train", *flags], check=True, capture_output=True)
    assert (tmp_path / "next/checkpoints/step-00000002").is_dir()
