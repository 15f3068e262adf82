"""tokenmill trace"""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING, Any

from tokenmill.cli.terminal import show

if TYPE_CHECKING:
    from tokenmill.loader.source import Piece


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="D", help="the folder of a training run")
    parser.add_argument(
        "--step", type=int, required=True, metavar="N", help="the step; the first is 1"
    )
    parser.add_argument("--json", action="store_true", help="print a list of pieces for each row")


def run(args: argparse.Namespace) -> None:
    from tokenmill.runs.tracing import trace

    rows = [list(map(_facts, pieces)) for pieces in trace(args.run_dir, args.step)]
    if args.json:
        show(json.dumps(rows))
        return
    for number, pieces in enumerate(rows):
        show(f"step {args.step}, row {number}" + ("" if pieces else ": padding"))
        for piece in pieces:
            origin = "{path}:{line}" if piece["path"] else "(origin unknown)"
            where = "  {corpus}, document {document}, tokens {start} to {stop}"
            show(f"  {origin}{where}".format(**piece))


def _facts(piece: Piece) -> dict[str, Any]:
    """The documents have the numbers that `inspect` takes."""
    names = ("document", "start", "stop", "path", "line")
    return {"corpus": piece.corpus.path, **{name: getattr(piece, name) for name in names}}
