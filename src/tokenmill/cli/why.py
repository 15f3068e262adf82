"""tokenmill why"""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("curation", metavar="DIR", help="the output of `tokenmill curate`")
    parser.add_argument("place", metavar="FILE:LINE", help="an input, and a line in it from 1")


def run(args: argparse.Namespace) -> None:
    from tokenmill.cli.terminal import show
    from tokenmill.core.errors import ConfigError
    from tokenmill.curation.curation import Curation

    path, _, line = args.place.rpartition(":")
    if not (path and line.isdecimal() and len(line) < 19):
        raise ConfigError(f"{args.place!r} is not FILE:LINE. Write it like crawl/a.jsonl:12.")
    show(Curation(args.curation).why(path, int(line)))
