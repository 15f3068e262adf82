"""tokenmill export"""

from __future__ import annotations

import argparse

from tokenmill.cli.experiment_flags import add_import_flag
from tokenmill.cli.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="D", help="a run folder, a checkpoint or a hub name")
    parser.add_argument("--output", required=True, metavar="DIR", help="the folder to make")
    parser.add_argument("--ema", action="store_true", help="take the run's moving averages")
    parser.add_argument(
        "--tokenizer", metavar="NAME_OR_PATH", help="a tokenizer, for a model that stores none"
    )
    parser.add_argument(
        "--heads", type=int, metavar="N", help="attention heads of an original GLM checkpoint"
    )
    add_import_flag(parser)


def run(args: argparse.Namespace) -> None:
    from tokenmill.decoding.exporting import export
    from tokenmill.experiments.registry import import_modules

    import_modules(args.modules)
    options = {"ema": args.ema, "tokenizer": args.tokenizer, "heads": args.heads}
    show(str(export(args.source, args.output, **options)))
