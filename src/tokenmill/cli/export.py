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
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="of the weights (default: float32)",
    )
    parser.add_argument(
        "--shard-bytes",
        type=int,
        default=2 * 10**9,
        metavar="N",
        help="the most in one file (default: 2 GB)",
    )
    parser.add_argument("--adapter", action="store_true", help="of a LoRA run, only the adapter")
    add_import_flag(parser)


def run(args: argparse.Namespace) -> None:
    from tokenmill.decoding.exporting import export
    from tokenmill.experiments.registry import import_modules

    import_modules(args.modules)
    options = {"ema": args.ema, "tokenizer": args.tokenizer, "heads": args.heads}
    options |= {"dtype": args.dtype, "shard_bytes": args.shard_bytes, "adapter": args.adapter}
    show(str(export(args.source, args.output, **options)))
