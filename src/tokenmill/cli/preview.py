"""tokenmill preview"""

from __future__ import annotations

import argparse
import json
from typing import Any

from tokenmill.cli.terminal import show_styled

_SEQ_LENGTH = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("corpus", metavar="CORPUS", help="the corpus's path without `.bin`")
    names = "Causal (the default), CausalStreams, BlankInfilling, MaskedLM or SpanCorruption"
    add("--objective", default="Causal", metavar="NAME", help=names)
    length = "tokens in a row (default: %(default)s)"
    add("--seq-length", type=int, default=_SEQ_LENGTH, metavar="N", help=length)
    add("--preset", metavar="NAME", help="one of BlankInfilling's published configs")
    option = "an option of the objective, such as packing=whole; may be repeated"
    add("--set", action="append", default=[], metavar="KEY=VALUE", help=option)
    add("--rows", type=int, default=2, metavar="N", help="the batch's size (default: %(default)s)")
    add("--step", type=int, default=1, metavar="N", help="which batch (default: %(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="the loader's seed (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    from tokenmill.core.errors import ConfigError
    from tokenmill.loader.preview import preview
    from tokenmill.objectives.catalog import objective_class, objective_from

    settings = {"objective": args.objective}
    if args.preset is not None:
        if not hasattr(kind := objective_class(args.objective), "preset"):
            raise ConfigError(
                f"{kind.__name__} has no presets. Add --objective BlankInfilling, or leave out "
                "--preset."
            )
        settings = kind.preset(args.preset).settings()
    settings |= {"seq_length": args.seq_length, **dict(map(_option, args.set))}
    objective = objective_from(settings)
    show_styled(preview(args.corpus, objective, rows=args.rows, step=args.step, seed=args.seed))


def _option(entry: str) -> tuple[str, Any]:
    key, _, value = entry.partition("=")
    try:
        return key, json.loads(value.lower())
    except ValueError:
        return key, value
