"""tokenmill trace"""

from __future__ import annotations

import argparse
import json
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from tokenmill.cli.experiment_flags import add_device_flag
from tokenmill.cli.terminal import show, show_styled

if TYPE_CHECKING:
    from rich.text import Text


# A token whose loss is above so many times the step's gets this style.
_HEAT = ((2.0, "bold white on red"), (1.4, "bold red"), (1.0, "yellow"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="D", help="the folder of a training run")
    parser.add_argument(
        "--step", type=int, required=True, metavar="N", help="the step; the first is 1"
    )
    parser.add_argument("--json", action="store_true", help="print a list of pieces for each row")
    parser.add_argument("--text", action="store_true", help="show each row's text")
    by_loss = "the same, sorted and coloured by loss under the nearest earlier checkpoint"
    parser.add_argument("--loss", action="store_true", help=by_loss)
    parser.add_argument("--rows", type=int, metavar="K", help="with those, only the first K rows")
    add_device_flag(parser)


def run(args: argparse.Namespace) -> None:
    from tokenmill.cli.search import quieten_loaders
    from tokenmill.runs.tracing import piece_facts, trace

    quieten_loaders()
    if args.text or args.loss or args.rows is not None:
        return _show_text(args)
    rows = [list(map(piece_facts, pieces)) for pieces in trace(args.run_dir, args.step)]
    if args.json:
        show(json.dumps(rows))
        return
    for number, pieces in enumerate(rows):
        show(f"step {args.step}, row {number}" + ("" if pieces else ": padding"))
        for piece in pieces:
            show(_origin(piece))


def _origin(piece: dict[str, Any]) -> str:
    origin = "{path}:{line}" if piece["path"] else "(origin unknown)"
    where = "  {corpus}, document {document}, tokens {start} to {stop}"
    return f"  {origin}{where}".format(**piece)


def _show_text(args: argparse.Namespace) -> None:
    from tokenmill.viewer.steps import read_step

    found = read_step(args.run_dir, args.step, loss=args.loss, rows=args.rows, device=args.device)
    if args.json:
        return show(json.dumps(found))
    if args.loss:
        late = ", since no earlier one is left" if found["checkpoint"] >= args.step else ""
        show(
            f"step {args.step} has the loss {found['loss']:.3f} under the checkpoint of step "
            f"{found['checkpoint']}{late}. The redder a token, the higher its loss."
        )
    for row in found["rows"]:
        loss = "" if row.get("loss") is None else f": loss {row['loss']:.3f}"
        show(f"step {args.step}, row {row['number']}" + (loss if row["pieces"] else ": padding"))
        for piece in row["pieces"] if row["parts"] and row["parts"][0]["piece"] is None else ():
            show(_origin(piece))
        for part in row["parts"]:
            if part["piece"] is not None:
                show(_origin(row["pieces"][part["piece"]]))
            show_styled(_styled(part, found.get("loss")))


def _styled(part: dict[str, Any], mean: float | None) -> Text:
    """As in `preview`, what has loss is «in quotes»."""
    from rich.text import Text

    from tokenmill.core.text import printable
    from tokenmill.loader.preview import LOSS, MASK

    line = Text(f"    {part['title']}: " if part["title"] else "    ")
    tokens = zip(part["role"], part["text"], part.get("loss", part["role"]), strict=True)
    for role, run in groupby(tokens, itemgetter(0)):
        line.append("«" if role == "target" else "")
        highest = 0.0  # Of the tokens of one character, only the last has a text.
        for _, text, loss in run:
            style = {"target": LOSS, "mask": MASK}.get(role)
            if mean and role == "target":
                highest = max(highest, loss)
                style = next((name for times, name in _HEAT if highest > times * mean), None)
            highest = 0.0 if text else highest
            line.append(printable(text).replace("\n", "\\n").replace("\t", "\\t"), style)
        line.append("»" if role == "target" else "")
    return line
