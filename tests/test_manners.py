"""How the program treats terminals, pipes and Ctrl-C, in real processes."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import time

import pytest
from support import TOKENMILL, make_corpus, tiny_tokenizer

COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:[349]\d|10[0-7])(?:;\d+)*m")
LINES = (json.dumps({"text": "The mill turns. " * 60}) + "\n").encode() * 1000


@pytest.fixture(autouse=True)
def plain_settings(monkeypatch, tmp_path):
    for name in "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "PYTHON_COLORS", "PYTHONUNBUFFERED":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    texts = [f"The mill turns {n} times. " * 20 for n in range(200)]
    return make_corpus(tmp_path_factory.mktemp("manners"), texts).path


@contextlib.contextmanager
def started(*command, **streams):
    """With Ctrl-C heeded, as in a foreground job, even if the tests run in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        process = subprocess.Popen(command, **streams)
    finally:
        signal.signal(signal.SIGINT, before)
    with process:
        try:
            yield process
        finally:
            process.kill()


def watch(*arguments, terminal, interrupt_at=None):
    """The exit code and all that was printed. Until `interrupt_at` shows, text flows into stdin."""
    reader, writer = pty.openpty() if terminal else os.pipe()
    streams = {"stdin": subprocess.PIPE, "stdout": writer, "stderr": writer, "bufsize": 0}
    shown = b""
    with started(*TOKENMILL, *arguments, **streams) as process, open(reader, "rb", 0) as screen:
        os.close(writer)
        os.set_blocking(reader, False)
        while interrupt_at and not re.search(interrupt_at.encode(), shown):
            if "-" in arguments:
                process.stdin.write(LINES)
            time.sleep(0.05)
            shown += screen.read(1 << 16) or b""
            assert process.poll() is None, shown
        if interrupt_at:
            process.send_signal(signal.SIGINT)
        process.stdin.close()
        os.set_blocking(reader, True)
        with contextlib.suppress(OSError):  # A terminal ends with an error.
            while more := screen.read(1 << 16):
                shown += more
        return process.wait(), shown.decode()


def interrupted_build(folder, terminal):
    tiny_tokenizer().save(folder / "tokenizer")
    flags = ["--input", "-", "--output-prefix", "out", "--tokenizer", "tokenizer"]
    code, shown = watch("preprocess", *flags, terminal=terminal, interrupt_at="MB/s")
    assert code == 130 and shown.rstrip().endswith("interrupted") and "Traceback" not in shown
    return shown


@pytest.mark.parametrize("no_color", ["", "1"])
def test_preview_has_colours_unless_they_are_declined(corpus, no_color, monkeypatch):
    monkeypatch.setenv("NO_COLOR", no_color)
    code, shown = watch("preview", corpus, terminal=True)
    assert code == 0 and "mill" in shown
    assert bool(COLOUR.search(shown)) != bool(no_color)


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_builds_bar_has_colours_unless_they_are_declined(no_color, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_COLOR", no_color)
    shown = interrupted_build(tmp_path, terminal=True)
    assert bool(COLOUR.search(shown)) != bool(no_color)
    assert shown.rfind("\x1b[?25h") >= shown.rfind("\x1b[?25l")  # The cursor is back.


def test_a_build_logs_plain_lines(tmp_path):
    assert not {"\x1b", "\r"} & set(interrupted_build(tmp_path, terminal=False))


@pytest.mark.parametrize("terminal", [False, True])
def test_ctrl_c_saves_a_run_whose_live_line_is_only_for_terminals(corpus, terminal, tmp_path):
    settings = [f"data.train={corpus}", "data.seq_length=16", "data.batch_size=2"]
    settings += ["train.steps=1000000", "train.log_every=1"]
    flags = ["--run-dir", "run", *(part for each in settings for part in ("--set", each))]
    code, shown = watch("train", "lm.gpt.Tiny", *flags, terminal=terminal, interrupt_at=r"loss \d")
    assert code == 130 and shown.rstrip().endswith("interrupted") and "Traceback" not in shown
    assert any((tmp_path / "run" / "checkpoints").iterdir())
    assert ("\x1b" in shown) == ("\r" in shown) == terminal
    assert not COLOUR.search(shown)


@pytest.mark.parametrize("module", ["tokenmill.cli.inspect", "numpy"])
@pytest.mark.parametrize("becomes", ["KeyboardInterrupt", "ImportError"])
def test_ctrl_c_during_an_import_is_quiet(corpus, module, becomes):
    code = f"""
import signal, sys
from tokenmill.cli.main import run

def interrupt(event, arguments):
    if event == "exec" and arguments[0].co_filename.endswith(files):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise {becomes}

files = tuple({module!r}.replace(".", "/") + end for end in (".py", "/__init__.py"))
sys.addaudithook(interrupt)
run()
"""
    with started(sys.executable, "-c", code, "inspect", corpus, stderr=subprocess.PIPE) as process:
        assert (process.stderr.read(), process.wait()) == (b"interrupted\n", 130)


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("call", ["--help", "--version", "train --help", "inspect {}"])
def test_a_closed_pipe_ends_a_command_quietly(corpus, call, unbuffered, closed_pipe, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    command = [*TOKENMILL, *(word.format(corpus) for word in call.split())]
    done = subprocess.run(command, stdout=closed_pipe, stderr=subprocess.PIPE)
    assert done.stderr == b""
    assert done.returncode in ((141,) if "{}" in call else (0, 141))  # argparse may hide the error.


def test_an_error_into_a_closed_pipe_ends_as_any_other_output_does(closed_pipe):
    done = subprocess.run([*TOKENMILL, "inspect", "absent"], stdout=closed_pipe, stderr=closed_pipe)
    assert done.returncode == 141


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_results_onto_a_full_disk_are_one_error(corpus):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*TOKENMILL, "inspect", corpus], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1
    assert done.stderr.startswith(b"error: ") and done.stderr.count(b"\n") == 1


KEEPS_A_LOG = """
class Log:
    def __init__(self):
        self.cycle, self.file = self, open("log.txt", "wb", 0)

    def __del__(self):
        self.file.write(b"closed")

log = Log()

def keep(text):
    return text
"""


@pytest.mark.parametrize(
    "call",
    [
        "experiments --import mine",
        "preprocess --input in.jsonl --output-prefix out --tokenizer tokenizer --filter mine:keep",
    ],
    ids=["--import", "--filter"],
)
def test_python_cleans_up_after_a_users_module(call, tmp_path):
    (tmp_path / "mine.py").write_text(KEEPS_A_LOG)
    (tmp_path / "in.jsonl").write_text('{"text": "The mill turns."}\n')
    tiny_tokenizer().save(tmp_path / "tokenizer")
    subprocess.run([*TOKENMILL, *call.split()], check=True)
    assert (tmp_path / "log.txt").read_text() == "closed"
