"""A checkpoint that is not as it was saved, and checkpoints that are out of reach."""

import os
import shutil
from pathlib import Path

import pytest
from support import FROZEN, write_corpus

import tokenmill as tm
from tokenmill.core import remote
from tokenmill.core.errors import DataError, StorageError
from tokenmill.runs.checksums import listed_files
from tokenmill.runs.folder import RunFolder
from tokenmill.train.experiment import recorded_experiment

SMALL = {"data.train": "web", "data.split": "8,2,0", "data.seq_length": 8, "data.batch_size": 2}
SMALL |= {"model.layers": 1, "model.hidden": 16, "train.eval_batches": 1, "train.keep_best": False}
SMALL |= {"train.checkpoint_every": 2, "train.precision": "fp16", "theta.ema_decay": 0.9}
LAST = Path("run/checkpoints/step-00000004")
BEFORE = r"remove \S*step-00000004 to fall back on the checkpoint before, \S*step-00000002"


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    write_corpus(tmp_path / "web", [range(n, n + 20) for n in range(30)], vocab_size=50)


def train(steps=4, name="lm.gpt.Tiny", run="run", **more):
    tm.run_experiment(name, run, {**SMALL, "train.steps": steps, **more})


def flipped(content):
    return content[:-3] + bytes([content[-3] ^ 1]) + content[-2:]


def flip(path):
    path.write_bytes(flipped(path.read_bytes()))


def contents():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


@pytest.mark.parametrize("damage", [flip, os.remove, lambda path: os.truncate(path, 9)])
@pytest.mark.parametrize(("name", "files"), [("lm.xl.Tiny", 7), ("multitask.gpt.Tiny", 13)])
def test_a_resume_refuses_damage_to_any_file_and_names_the_checkpoint_before(name, files, damage):
    train(name=name)
    saved = {path: content for path, content in contents().items() if LAST in path.parents}
    assert len(saved) == files
    for path, content in saved.items():
        damage(path)
        before = contents()
        with pytest.raises(DataError, match=f"{path} is (damaged|missing).*{BEFORE}"):
            train(6, name)
        assert contents() == before
        path.write_bytes(content)


def test_removing_a_checkpoint_falls_back_aloud(caplog):
    train()
    saved = (LAST / "model.safetensors").read_bytes()
    shutil.rmtree(LAST)
    train()
    assert "step 4 is gone from run/checkpoints, so the run goes back to step 2" in caplog.text
    assert (LAST / "model.safetensors").read_bytes() == saved


READERS = {
    "load_model": lambda: tm.load_model("run"),
    "one checkpoint": lambda: tm.load_model(LAST),
    "eval": lambda: tm.evaluate_run("run"),
    "generate": lambda: tm.generate("run", "1 2", max_new_tokens=1),
    "export": lambda: tm.export("run", "out", ema=True),
    "init_from": lambda: train(1, run="next", **{"model.init_from": "run"}),
}


@pytest.mark.parametrize("reader", READERS)
def test_each_reader_checks_the_files_that_it_reads(reader):
    train()
    (LAST / "optimizer.safetensors").unlink()
    names = ["model.safetensors"] + ["model.json"] * (reader != "eval")
    for name in names + ["task.safetensors"] * (reader in ("eval", "export")):
        for damage in flip, os.remove:
            content = (LAST / name).read_bytes()
            damage(LAST / name)
            with pytest.raises(DataError, match=f"{name} is (damaged|missing).*{BEFORE}"):
                READERS[reader]()
            (LAST / name).write_bytes(content)
    READERS[reader]()


def test_a_copy_of_a_checkpoint_is_checked_and_a_model_alone_loads():
    train()
    copy = Path(shutil.copytree(LAST, "task-copy"))
    flip(copy / "model.safetensors")
    with pytest.raises(DataError, match=r"fails its checksum\. Restore it\.$"):
        tm.load_model(copy)
    for name in "checksums.json", "state.json":
        (copy / name).unlink()
    assert tm.load_model(copy).config == tm.load_model(LAST).config


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_run_at_a_url_names_the_checkpoint_before_and_can_go_back_to_it(tmp_path, is_removed):
    url = f"memory://bucket/{tmp_path.name}"
    train(run=url)
    file = f"{url}/checkpoints/step-00000004/model.safetensors"
    content = remote.read(file)
    shutil.rmtree("cache")
    remote.remove(file) if is_removed else remote.write(file, flipped(content))
    with pytest.raises(DataError, match=f"{file} .*{BEFORE}"):
        train(run=url)
    for name in remote.listing(url, deep=True):
        if "step-00000004" in name:
            remote.remove(f"{url}/{name}")
    train(run=url)
    assert remote.read(file) == content
    flip(remote.working_path(url) / "checkpoints/step-00000004/model.safetensors")
    with pytest.raises(DataError, match="remove it to fetch that again"):
        tm.load_model(url)


@pytest.mark.parametrize("link", ["run", "run/checkpoints", "run/metrics.jsonl", str(LAST)])
def test_a_link_to_a_volume_that_is_not_mounted_is_refused(link, tmp_path):
    train()
    os.rename(link, "elsewhere")
    os.symlink(tmp_path / "volume", link)
    before = contents()
    with pytest.raises(StorageError, match=f"{link} is a link to .*volume.* Mount"):
        train(6)
    assert contents() == before and not os.path.exists("volume")
    os.rename("elsewhere", "volume")
    train(6)
    assert RunFolder("run").checkpoints.steps() == [2, 4, 6]


def test_a_run_that_has_saved_does_not_start_over():
    train(**{"train.checkpoint_every": 0})
    shutil.rmtree("run/checkpoints")
    os.mkdir("mount-point")
    os.symlink("../mount-point", "run/checkpoints")
    before = contents()
    for use in train, READERS["load_model"], READERS["eval"]:
        with pytest.raises(DataError, match="has trained to step 4 and saved, but"):
            use()
    assert contents() == before


def test_nor_does_a_run_that_kept_no_note_of_its_saves():
    train()
    shutil.rmtree("run/checkpoints")
    os.remove("run/saved.json")
    with pytest.raises(DataError, match="has trained to step 4 and saved, but"):
        train()
    metrics = Path("run/metrics.jsonl")  # As after a kill in the first save.
    metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[:2]))
    train()
    assert RunFolder("run").checkpoints.steps() == [2, 4]


def test_a_stored_run_with_checksums_is_checked_traced_and_resumed(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FROZEN / "run-v2", tmp_path / "copy"))
    run = RunFolder("run")
    assert (run.saved_step(), len(listed_files(run.newest_checkpoint()))) == (2, 4)
    assert [(x.line, x.document) for row in tm.trace("run", 2) for x in row] == [
        (1, 0),
        (9, 8),
        (10, 9),
    ]
    tm.run_experiment(recorded_experiment(run.read_record()), "run", {"train.steps": 3})
    flip(run.checkpoints.folder(2) / "model.safetensors")
    with pytest.raises(DataError, match="the run has no earlier checkpoint"):
        tm.load_model(run.checkpoints.folder(2))
