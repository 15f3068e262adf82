"""Compiled kernels on disk."""

import subprocess
import sys

PROGRAM = """
import resource, sys
import numpy as np
from tokenmill.core.jit import kernel

@kernel
def squares(count):
    out = np.empty(count, np.int64)
    for number in range(count):
        out[number] = number * number
    return out

if sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
print(squares(4), "compiled" if "numba.np.linalg" in sys.modules else "loaded")
"""


def test_a_kernel_outlives_a_failed_save_and_later_loads_without_the_compiler(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    for arguments, how in (["no room"], "compiled"), ([], "compiled"), ([], "loaded"):
        printed = subprocess.check_output([sys.executable, program, *arguments], text=True)
        assert printed == f"[0 1 4 9] {how}\n"
