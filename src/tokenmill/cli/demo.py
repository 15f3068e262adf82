"""tokenmill demo"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import sys

from tokenmill.cli.terminal import show, tell
from tokenmill.cli.tuning import tune_for_training


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It takes about a minute and downloads nothing. Run again, it resumes."
    parser.add_argument(
        "--dir",
        default="tokenmill-demo",
        metavar="D",
        help="the folder for the text, the corpus and the run (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    tune_for_training()
    from tokenmill.experiments.demo import run_demo

    demo = run_demo(args.dir)
    tell("\nA sample:\n")
    show(demo.sample)
    corpus, run_dir = demo.corpus.path, str(demo.run_dir)
    longer = ["--set", f"data.train={corpus}", "--set", f"train.steps={demo.steps * 4}"]
    tell("\nNext, try another prompt, look at the corpus, or train for longer:")
    for command in (
        ["generate", run_dir, "--prompt", "Open a file"],
        ["inspect", corpus],
        ["train", demo.experiment, "--run-dir", run_dir, *longer],
    ):
        tell("  " + shlex.join([*_program(), *command]))


def _program() -> list[str]:
    """How to call this installation: `make demo` runs it from an environment that is not active."""
    script = os.path.join(os.path.dirname(sys.executable), "tokenmill")
    if not os.path.exists(script):
        return [sys.executable, "-m", "tokenmill"]
    if shutil.which("tokenmill") == script:
        return ["tokenmill"]
    relative = os.path.relpath(script)
    return [script if relative.startswith("..") or os.sep not in relative else relative]
