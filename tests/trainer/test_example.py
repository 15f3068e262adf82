import subprocess
import sys
from pathlib import Path

import pytest
from support import hub_file

EXAMPLE = Path(__file__).parents[2] / "examples" / "classify.py"
SCRIPT = """
import runpy, sys
import tokenmill as tm
tm.Trainer, tm.Evaluator, tm.Accuracy, tm.CheckpointCallback
assert not {{"torch", "paddle", "jax", "tensorboard"}} & set(sys.modules)
runpy.run_path({example!r})["main"]([{backend!r}])
assert {{"torch", "paddle", "jax", "tensorboard"}} & set(sys.modules) == {{{backend!r}}}
"""


@pytest.mark.parametrize("backend", ["torch", "paddle"])
def test_the_example_learns_and_imports_no_other_framework(backend):
    hub_file("google-bert/bert-base-uncased", "tokenizer.json")
    script = SCRIPT.format(example=str(EXAMPLE), backend=backend)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    scores = dict(line.split() for line in done.stdout.splitlines() if "#" in line)
    assert float(scores["acc#acc#test"]) > 0.65  # The commonest of four labels has about a third.
    assert float(scores["f#macro#test"]) > 0.6
