"""What holds for the package and the command line as a whole."""

import importlib.metadata
import subprocess
import sys

import pytest
from support import TOKENMILL, run_cli

import tokenmill as tm
from tokenmill.cli.main import COMMANDS

REPORT_IMPORTS = """
import atexit, sys
before = set(sys.modules)
atexit.register(lambda: print(*set(sys.modules) - before, file=sys.stderr))
"""


def libraries_loaded_by(code):
    """The top-level packages outside the standard library that `code` imports."""
    done = subprocess.run(
        [sys.executable, "-c", REPORT_IMPORTS + code], capture_output=True, text=True, check=True
    )
    standard = {*sys.stdlib_module_names, "_missing_stdlib_info"}  # 3.15 has it, unlisted.
    return {name.partition(".")[0] for name in done.stderr.split()} - standard


def test_importing_the_package_loads_no_library():
    assert libraries_loaded_by("import tokenmill; dir(tokenmill)") == {"tokenmill"}


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_loads_no_library(command):
    code = f"from tokenmill.cli.main import main; main({[*command, '--help']})"
    assert libraries_loaded_by(code) == {"tokenmill"}


def test_corpora_and_batches_need_no_framework():
    loaded = libraries_loaded_by("import tokenmill as tm; tm.preprocess, tm.Corpus, tm.Loader")
    assert "numpy" in loaded
    assert not loaded & {"torch", "transformers", "tensorboard"}


@pytest.mark.parametrize("name", tm.__all__)
def test_a_public_name_resolves_and_is_documented(name):
    value = getattr(tm, name)
    assert value.__name__ == name
    assert value.__doc__
    assert name in dir(tm)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Corpse"):
        _ = tm.Corpse


def test_help_lists_every_command():
    done = run_cli("--help")
    assert done.returncode == 0
    assert set(COMMANDS) <= set(done.stdout.split())


def test_the_module_reports_the_installed_version():
    done = subprocess.run([*TOKENMILL, "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"tokenmill {importlib.metadata.version('tokenmill')}\n"


@pytest.mark.parametrize(
    "call",
    [
        [],
        ["no-such-command"],
        ["preprocess"],
        ["generate", "run", "--prompt", "a", "--seed", "many"],
        ["train", "lm.gpt.Absent", "--run-dir", "run"],
        *([name, "--no-such-flag"] for name in COMMANDS),
    ],
    ids=" ".join,
)
def test_a_wrong_call_exits_2_and_writes_nothing(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = run_cli(*call)
    assert (done.returncode, done.stdout) == (2, "")
    assert "error: " in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "call",
    [["demo"], ["train", "lm.gpt.Tiny", "--run-dir", "run"], ["generate", "run", "--prompt", "a"]],
    ids=lambda call: call[0],
)
def test_without_torch_a_command_names_the_extra(call, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from tokenmill.cli.main import run; run()"
    done = subprocess.run(
        [sys.executable, "-c", code, *call], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert done.stderr.startswith("error: torch is not installed")
    assert done.stderr.endswith(' -m pip install "tokenmill[train]"\n')
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["generate", "export", "load_model", "run_experiment"])
def test_without_torch_a_function_names_the_extra(name):
    code = f"import sys; sys.modules['torch'] = None; import tokenmill; tokenmill.{name}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "MissingExtraError: torch is not installed" in done.stderr


def test_a_misspelt_flag_gets_its_neighbour():
    done = run_cli("preprocess", "--input", "a", "--output-prefix", "b", "--append-eos")
    assert done.returncode == 2
    assert done.stderr.endswith("--append-eos. Did you mean --append-eod?\n")
