"""Chooses the command, and turns its errors into a message and an exit code.

A command is a module of this package with `add_arguments(parser)` and `run(args)`. Only the chosen
one is imported, and it imports heavy libraries inside `run`, so that help answers at once.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module

from tokenmill import __version__

TYPE_CHECKING = False  # Importing `typing` would slow the help down.
if TYPE_CHECKING:
    from typing import Any

COMMANDS = {
    "curate": "filter, deduplicate and decontaminate text",
    "why": "say why a curation kept or dropped a line",
    "preprocess": "tokenize text into a corpus",
    "inspect": "describe a corpus, or show one of its documents",
    "verify": "check a corpus against its checksums",
    "merge": "join corpora into one",
    "convert": "make a corpus of an older Megatron pair or a GLM folder",
    "index": "build a corpus's search index, or bring it up to date",
    "search": "find text in a corpus or in a run's data, with its lines and steps",
    "train-tokenizer": "learn a new tokenizer from text",
    "preview": "show an objective's rows as text",
    "experiments": "list the experiments, show one, or compare two",
    "train": "train an experiment, or resume it",
    "eval": "score or decode the checkpoints of a run, once or as it trains",
    "score": "score a model on text or on benchmarks",
    "trace": "show the files and lines behind a training step",
    "view": "look at runs, corpora and curations in a browser",
    "generate": "continue a prompt with a model, or fill its blanks",
    "chat": "talk to a model in the terminal",
    "export": "write a model as a safetensors folder",
    "demo": "build a small corpus, train on it and print a sample",
}
_interrupts: list[int] = []


def main(argv: list[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    try:
        return _run_command(_parse(sys.argv[1:] if argv is None else argv))
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return _interrupted()
    except Exception:
        if _interrupts:  # A library that is loading may turn Ctrl-C into an error of its own.
            return _interrupted()
        raise


class _Store(argparse.Action):
    """What a flag does by default. Given again, it adds to its list, or says what it replaces."""

    _given = False

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        before = getattr(namespace, self.dest) if self._given else None
        if isinstance(before, list):
            values = [*before, *values]
        elif self._given and before != values:
            from tokenmill.cli.terminal import tell

            tell(f"warning: {option_string} takes one value: {values} replaces {before}.")
        self._given = True
        setattr(namespace, self.dest, values)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tokenmill", description="From raw text to a trained language model."
    )
    parser.add_argument("--version", action="version", version=f"tokenmill {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        if argv[:1] == [name]:
            module = import_module(f"tokenmill.cli.{name.replace('-', '_')}")
            command.register("action", None, _Store)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args, unknown = parser.parse_known_args(argv)
    # Before Python 3.12, argparse loses an optional positional that comes after a flag.
    if getattr(args, "query", "") is None and unknown[:-1] in ([], ["--"]) and unknown:
        is_flag = len(unknown) == 1 and unknown[0].startswith("--") and " " not in unknown[0]
        args.query, unknown = (None, unknown) if is_flag else (unknown[-1], [])
    if unknown:
        _refuse(commands.choices.get(argv[0], parser), unknown)
    return args


def _refuse(parser: argparse.ArgumentParser, unknown: list[str]) -> None:
    from difflib import get_close_matches

    from tokenmill.core.text import printable

    near = get_close_matches(unknown[0].partition("=")[0], list(parser._option_string_actions), 1)
    advice = f"Did you mean {near[0]}?" if near else f"See `{parser.prog} --help`."
    words = printable(" ".join(unknown))
    parser.exit(2, f"{parser.prog}: error: unrecognized arguments: {words}. {advice}\n")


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
        raise
    except OSError as error:
        tell(f"error: {explain(error)}")
        return 1
    return code or 0


def _interrupted() -> int:
    from tokenmill.cli.terminal import tell

    with suppress(OSError):  # Ctrl-C also ends whatever reads a pipe.
        tell("interrupted")
    return 128 + signal.SIGINT


def _note_interrupt(number: int, frame: object) -> None:
    _interrupts.append(number)
    raise KeyboardInterrupt


def run() -> None:
    """The entry point of the `tokenmill` program."""
    if sys.stderr and not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if heeds_ctrl_c := signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _note_interrupt)
    try:
        sys.exit(main())
    finally:
        if heeds_ctrl_c:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # No traceback from Python's own cleanup.
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:  # Python would try again on exit, and complain.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
