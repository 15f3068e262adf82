"""Chooses the command, and turns its errors into a message and an exit code.

A command is a module of this package with `add_arguments(parser)` and `run(args)`. Only the chosen
one is imported, and it imports heavy libraries inside `run`, so that help answers at once.
"""

from __future__ import annotations

import argparse
import gc
import os
import sys
from importlib import import_module

from tokenmill import __version__

COMMANDS = {
    "preprocess": "tokenize text into a corpus",
    "inspect": "describe a corpus, or show one of its documents",
    "verify": "check a corpus against its checksums",
    "merge": "join corpora into one",
    "convert": "make a corpus of an older Megatron pair or a GLM folder",
    "train-tokenizer": "learn a new tokenizer from text",
    "preview": "show an objective's rows as text",
    "experiments": "list the experiments, show one, or compare two",
    "train": "train an experiment, or resume it",
    "eval": "score or decode the checkpoints of a run, once or as it trains",
    "trace": "show the files and lines behind a training step",
    "generate": "continue a prompt with a model, or fill its blanks",
    "export": "write a model as a safetensors folder",
    "demo": "build a small corpus, train on it and print a sample",
}


def main(argv: list[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="tokenmill", description="From raw text to a trained language model."
    )
    parser.add_argument("--version", action="version", version=f"tokenmill {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        if argv[:1] == [name]:
            module = import_module(f"tokenmill.cli.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return _run_command(parser.parse_args(argv))


def _run_command(args: argparse.Namespace) -> int:
    from tokenmill.cli.terminal import show_logs, tell
    from tokenmill.core.errors import TokenmillError
    from tokenmill.core.files import explain

    show_logs()
    try:
        code = args.run(args)
        sys.stdout.flush()
    except TokenmillError as error:
        tell(f"error: {error}")
        return error.exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes on exit.
        return 141
    except OSError as error:
        tell(f"error: {explain(error)}")
        return 1
    except KeyboardInterrupt:
        tell("interrupted")
        return 130
    return code or 0


def run() -> None:
    """The entry point of the `tokenmill` program."""
    code = main()
    gc.freeze()  # Spares Python a last search for cycles among all that was imported.
    sys.exit(code)
