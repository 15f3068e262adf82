"""tokenmill merge"""

from __future__ import annotations

import argparse

from tokenmill.cli.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("corpora", nargs="*", metavar="CORPUS", help="a corpus's path without `.bin`, or a folder")
    add("--input", action="append", default=[], metavar="DIR", help="all corpora in this folder")
    add("--multimodal", action="store_true", help="changes nothing: modes are always kept")
    add_output_arguments(parser)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output-prefix", required=True, metavar="P", help="writes the corpus P")
    add("--tokenizer", metavar="NAME_OR_PATH", help="the tokenizer of sources that record none")
    add("--shard-tokens", type=int, metavar="N", help="start a new shard after N tokens")
    add("--overwrite", action="store_true", help="replace a corpus that exists")


def run(args: argparse.Namespace) -> None:
    write([*args.corpora, *args.input], args)


def write(sources: list[str], args: argparse.Namespace) -> None:
    from tokenmill.prepare.merging import merge

    corpus = merge(
        sources,
        args.output_prefix,
        tokenizer=args.tokenizer,
        shard_tokens=args.shard_tokens,
        overwrite=args.overwrite,
    )
    show(f"{corpus.path}: {len(corpus):,} documents, {corpus.num_tokens:,} tokens")
