"""Compiled kernels on disk."""

import subprocess
import sys

import pytest

PROGRAM = """
import resource, sys
import numpy as np
from numba.core.event import install_recorder
from tokenmill.core.jit import kernel

@kernel
def squares(count):
    out = np.empty(count, np.int64)
    for number in range(count):
        out[number] = number * number
    return out

if sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
with install_recorder("numba:compile") as compilations:
    print(squares(4), "compiled" if compilations.buffer else "loaded")
"""


def test_a_kernel_outlives_a_failed_save_and_later_loads_without_compiling(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    for arguments, how in (["no room"], "compiled"), ([], "compiled"), ([], "loaded"):
        printed = subprocess.check_output([sys.executable, program, *arguments], text=True)
        assert printed == f"[0 1 4 9] {how}\n"


def test_a_failed_save_does_not_bring_back_an_older_sources_code(tmp_path):
    def printed(*arguments):
        return subprocess.check_output([sys.executable, program, *arguments], text=True)

    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    printed()
    # The limit leaves room for the index, and none for the code.
    program.write_text(PROGRAM.replace("number * number", "-number").replace("100", "3000"))
    assert printed("little room") == printed() == "[ 0 -1 -2 -3] compiled\n"


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
def test_a_cache_file_that_was_cut_short_is_made_again(tmp_path, monkeypatch, ending):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    (program := tmp_path / "program.py").write_text(PROGRAM)
    subprocess.check_output([sys.executable, program])
    (file,) = tmp_path.glob(f"cache/*/*.{ending}")
    file.write_bytes(file.read_bytes()[:40])
    for how in "compiled", "loaded":
        assert subprocess.check_output([sys.executable, program], text=True) == f"[0 1 4 9] {how}\n"
