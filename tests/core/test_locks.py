"""File systems that have no flock, and cannot flush a folder."""

import errno
import fcntl
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support import make_corpus

import tokenmill as tm
from tokenmill.core import locks
from tokenmill.core.files import write_json
from tokenmill.core.locks import exclusive

HOLDER = """
import errno, fcntl, socket, sys
from tokenmill.core import locks
def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock, locks._LEASE_SECONDS, locks._RENEWAL_SECONDS = flock, 2.0, 0.05
if sys.argv[2] == "another node":
    socket.gethostname = lambda: "another-node"
with locks.exclusive(sys.argv[1], "busy"):
    print("holding", flush=True)
    sys.stdin.read()
"""


def fail_on_folders(monkeypatch, code):
    fsync = os.fsync

    def picky(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", picky)


@pytest.fixture(autouse=True)
def no_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 2.0)
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 0.05)


@pytest.fixture(params=["this node", "another node"])
def holder(request, tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path / "lock", request.param]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert process.stdout.readline() == "holding\n"
        yield process
        process.kill()


def test_a_living_writer_keeps_others_out_and_a_killed_one_does_not(holder, tmp_path):
    with pytest.raises(tm.TokenmillError, match="busy"), exclusive(tmp_path / "lock", "busy"):
        pass
    holder.kill()
    holder.wait()
    with exclusive(tmp_path / "lock", "busy"):
        assert os.listdir(tmp_path) == ["lock.lease"]
    assert not os.listdir(tmp_path)


def test_another_thread_may_release_the_lock(tmp_path, monkeypatch):
    monkeypatch.setattr("filelock.SoftFileLease.__del__", lambda _: None)  # It would release too.
    held = ExitStack()
    held.enter_context(exclusive(tmp_path / "lock", "busy"))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(held.close).result()
    assert not os.listdir(tmp_path)


def test_a_writer_that_has_lost_its_lock_ends(holder, tmp_path):
    (tmp_path / "lock.lease").unlink()
    assert holder.wait(30) == 1 and "has lost its lock" in holder.stderr.read()


def test_a_build_and_a_run_work(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 60.0)
    fail_on_folders(monkeypatch, errno.EINVAL)
    corpus = make_corpus(tmp_path, [f"Document {number} says hello" for number in range(200)])
    settings = {"data.train": corpus.path, "data.seq_length": 16, "data.batch_size": 2}
    settings |= {"data.split": "9,1,0", "train.warmup_steps": 0, "train.steps": 1}
    tm.run_experiment("lm.gpt.Tiny", tmp_path / "run", settings)
    assert (tmp_path / "run/checkpoints/step-00000001").is_dir()
    assert not list(tmp_path.rglob("*lock*"))


def test_a_disk_that_fails_to_flush_is_still_an_error(tmp_path, monkeypatch):
    fail_on_folders(monkeypatch, errno.EIO)
    with pytest.raises(tm.TokenmillError, match="Input/output error"):
        write_json(tmp_path / "file", 1)
