import json
import shlex
import statistics
import subprocess
import time

import pytest
from support import TOKENMILL, run_cli

import tokenmill as tm
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.locks import exclusive
from tokenmill.experiments import demo
from tokenmill.tokenizers.training import train_byte_level_bpe

STEPS = 60


def losses(run_dir):
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["loss"]) for line in lines if "lr" in line]


def test_a_killed_demo_finishes_learns_and_can_be_run_again(tmp_path, monkeypatch):
    folder = tmp_path / "my demo"
    with subprocess.Popen([*TOKENMILL, "demo", "--dir", folder]) as process:
        try:
            while not (folder / "run" / "metrics.jsonl").exists():
                assert process.poll() is None
                time.sleep(0.02)
        finally:
            process.kill()

    monkeypatch.setattr(demo, "_STEPS", STEPS)
    first = run_cli("demo", "--dir", folder)
    assert first.returncode == 0, first.stderr
    steps, values = zip(*losses(folder / "run"), strict=True)
    assert steps == tuple(range(1, STEPS + 1))
    assert statistics.mean(values[-10:]) < values[0] - 1
    assert first.stdout.startswith("Return the")
    assert len(first.stdout.strip()) > 40

    metrics = (folder / "run" / "metrics.jsonl").read_bytes()
    again = tm.run_demo(folder)
    assert again.sample + "\n" == first.stdout
    assert (folder / "run" / "metrics.jsonl").read_bytes() == metrics
    record = json.loads((folder / "docstrings.jsonl").read_text().partition("\n")[0])
    assert again.corpus.tokenizer.decode(again.corpus[0]) == record["text"] + "<|endoftext|>"

    hints = [shlex.split(line) for line in first.stderr.splitlines()[-3:]]
    for words, command in zip(hints, ("generate", "inspect", "train"), strict=True):
        program, arguments = words[: words.index(command)], words[words.index(command) :]
        subprocess.run([*program, "--version"], check=True)
        shorter = ["--set", f"train.steps={STEPS + 1}"] if command == "train" else []
        assert run_cli(*arguments, *shorter).returncode == 0
    assert losses(folder / "run")[-1][0] == STEPS + 1


def test_a_demo_of_the_first_release_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_FIRST_RELEASE", ("lm.gpt.Tiny", 3))
    with monkeypatch.context() as earlier:
        earlier.setattr(demo, "_EXPERIMENT", "lm.gpt.Tiny")
        earlier.setattr(demo, "_STEPS", 2)
        tm.run_demo(tmp_path)
    assert tm.run_demo(tmp_path).experiment == "lm.gpt.Tiny" and len(losses(tmp_path / "run")) == 3


def test_docstrings_come_from_the_library_alone_and_nothing_is_run(tmp_path, monkeypatch, caplog):
    sources = {
        "os.py": '"Module."\nraise SystemExit\nclass A:\n "Class."\n async def f(self): "Method."',
        "json/tool.py": 'try: pass\nexcept OSError:\n def f(): "Nested."\ndef g(): "Module."',
        "json/tests/test_tool.py": '"A test."',
        "site-packages/other.py": '"Installed."',
        "sitecustomize.py": '"Local."',
        "re.py": r'"Half a pair: \ud800"',
        "io.py": "def (",
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    target = tmp_path / "out.jsonl"
    with pytest.raises(DataError, match="only 4 docstrings"):
        demo._write_docstrings(tmp_path, target)
    assert not target.exists()
    assert "io.py" in caplog.text

    monkeypatch.setattr(demo, "_MIN_DOCSTRINGS", 1)
    demo._write_docstrings(tmp_path, target)
    assert sorted(demo._read_texts(target)) == ["Class.", "Method.", "Module.", "Nested."]


def test_a_folder_that_cannot_be_used_is_explained(tmp_path):
    (tmp_path / "docstrings.jsonl").write_text("mine")
    for folder, cause in [
        (tmp_path / "docstrings.jsonl", "is in the way"),
        (tmp_path, "is not the demo's text"),
    ]:
        done = run_cli("demo", "--dir", folder)
        assert done.returncode == 1
        assert cause in done.stderr
    assert (tmp_path / "docstrings.jsonl").read_text() == "mine"
    with exclusive(tmp_path / ".demo.lock", ""):
        assert "another demo is running" in run_cli("demo", "--dir", tmp_path).stderr


def test_a_trained_tokenizer_repeats_compresses_and_encodes_unseen_text():
    texts = [f"the mill grinds {number} sacks of grain" for number in range(200)]
    tokenizer = train_byte_level_bpe(texts, 300)
    assert (tokenizer.vocab_size, tokenizer.special_ids["eod"]) == (300, 0)
    assert tokenizer.fingerprint == train_byte_level_bpe(texts, 300).fingerprint
    assert len(tokenizer.encode("the mill grinds")) == 3
    assert tokenizer.decode(tokenizer.encode("磨坊 \x00🌾\r\n")) == "磨坊 \x00🌾\r\n"
    with pytest.raises(ConfigError, match="257 or more"):
        train_byte_level_bpe(texts, 256)
