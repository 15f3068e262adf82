"""Kernels that run from saved machine code."""

import os
import subprocess
import sys

import pytest

KERNELS = """
import numpy as np
from tokenmill.core.native_compiler import load_word, routine

@routine
def total(pair, table, scale, twice):
    found = pair.first[table[1, 2]] + pair.second + (load_word(pair.first, 1) >> np.uint64(56))
    return np.int64(found * scale) * (2 if twice else 1)

@routine
def raises(number):
    if number:
        raise ValueError
    return 0
"""
PROGRAM = """
import sys
import numpy as np
from own import Pair
from tokenmill.core.native import NativeKernel

pair = Pair(np.arange(10, 20, dtype=np.uint8), -3)
table = np.arange(6, dtype=sys.argv[1]).reshape(2, 3)
total = NativeKernel("own.kernels", "total")(pair, table, 1.5, True)
assert "numba" not in sys.modules
print(total, sys.modules["tokenmill.core.native"]._compiler._process is not None)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    (tmp_path / "own").mkdir()
    (tmp_path / "own/kernels.py").write_text(KERNELS)
    pair = "import collections; Pair = collections.namedtuple('Pair', 'first second')"
    (tmp_path / "own/__init__.py").write_text(pair)

    def printed(dtype="int32", program=PROGRAM):
        env = os.environ | {
            "PYTHONDONTWRITEBYTECODE": "1",
            "TOKENMILL_CACHE": str(tmp_path / "cache"),
        }
        command = [sys.executable, "-B", "-c", program, dtype]
        done = subprocess.run(command, cwd=tmp_path, env=env, text=True, capture_output=True)
        return done.stdout.strip() or done.stderr

    return printed


def test_it_is_compiled_only_for_new_source_new_types_or_a_damaged_file(run, tmp_path):
    assert [run(), run()] == ["90 True", "90 False"]
    (saved,) = tmp_path.glob("own/__pycache__/*.bin")
    saved.write_bytes(saved.read_bytes()[:-9])
    assert [run(), run("int16"), run()] == ["90 True", "90 True", "90 False"]
    (tmp_path / "own/kernels.py").write_text(KERNELS.replace("2 if", "3 if"))
    assert run() == "135 True"


def test_code_is_kept_in_the_users_cache_if_the_package_cannot_be_written_to(run, tmp_path):
    (tmp_path / "own/__pycache__").touch()
    assert [run(), run()] == ["90 True", "90 False"]
    assert len(list(tmp_path.glob("cache/kernels/*/*.bin"))) == 1


def test_numbas_folder_counts_and_its_switch_does_not(run, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "chosen"))
    assert [run(), run()] == ["90 True", "90 False"]
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.bin")] == ["chosen"]


def test_a_compiler_that_has_ended_is_started_again_and_one_that_cannot_run_is_named(run):
    again = """
from tokenmill.core import native
native._compiler._process.kill()
print(NativeKernel("own.kernels", "total")(pair, table, 1.5, 0))
native._compiler._process.kill()
sys.executable = "false"
try:
    NativeKernel("own.kernels", "total")(pair, table, 1, 0)
except native.TokenmillError as error:
    print(error)
"""
    _, second, third = run(program=PROGRAM + again).splitlines()
    assert second == "45" and "own.kernels.total ended with status 1" in third


def test_a_kernel_that_could_raise_is_refused(run):
    program = "import tokenmill.core.native as n; n.NativeKernel('own.kernels', 'raises')(0)"
    assert "raises can raise or allocate" in run(program=program)
