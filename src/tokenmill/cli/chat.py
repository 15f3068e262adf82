"""tokenmill chat"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress

from tokenmill.cli.experiment_flags import (
    SAMPLING,
    add_decoding_flags,
    add_device_flag,
    chosen_decoding,
)
from tokenmill.cli.terminal import show, show_part, tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each line is a message, from a pipe too. Ctrl-C stops an answer; Ctrl-D ends."
    add = parser.add_argument
    add("source", metavar="MODEL", help="a run folder, a checkpoint, an export or a hub name")
    add("--system", metavar="TEXT", help="the system prompt")
    add_decoding_flags(parser, SAMPLING)
    add_device_flag(parser)


def run(args: argparse.Namespace) -> None:
    from tokenmill.core.errors import TokenmillError
    from tokenmill.decoding.chatting import Chat

    given = chosen_decoding(args, SAMPLING)
    chat = Chat(args.source, system=args.system, device=args.device, **given)
    is_typed = sys.stdin.isatty()
    for line in _typed() if is_typed else _piped():
        if not line.strip():
            continue
        try:
            for piece in chat.reply(line.rstrip("\r\n")):
                show_part(piece)
        except (KeyboardInterrupt, TokenmillError) as error:
            if not is_typed:
                raise
            tell(f"error: {error}" if str(error) else "")
        show("\n" if is_typed else "")


def _piped() -> Iterator[str]:
    from tokenmill.core.errors import DataError

    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise DataError(f"line {number} of the input is not UTF-8. Convert it.") from None


def _typed() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 - gives `input` its editing keys.

    tell("Write a message and press Enter. Ctrl-D ends the chat.")
    with suppress(EOFError):
        while True:
            yield input("> ")
    show()
