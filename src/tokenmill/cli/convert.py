"""tokenmill convert"""

from __future__ import annotations

import argparse

from tokenmill.cli import merge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a Megatron pair, or GLM's .lazy or .scatter folder"
    )
    merge.add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    merge.write([args.source], args)
