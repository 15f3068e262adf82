"""Runs tests/devices on the stand-in accelerator, which takes over the process that loads it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).with_name("devices")
FILES = sorted({*FOLDER.glob("test_*.py")} - {*FOLDER.glob("test_cuda*.py")})


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_on_the_stand_in(file):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", file]
    env = {**os.environ, "TOKENMILL_TEST_DEVICE": "twin", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
