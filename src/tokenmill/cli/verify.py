"""tokenmill verify"""

from __future__ import annotations

import argparse

from tokenmill.cli.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", metavar="CORPUS", help="the corpus's path without `.bin`")


def run(args: argparse.Namespace) -> None:
    from tokenmill.corpus.corpus import Corpus

    corpus = Corpus(args.corpus)
    show("\n  ".join([f"{corpus.path}: OK", *corpus.verify()]))
