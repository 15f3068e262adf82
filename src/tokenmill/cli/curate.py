"""tokenmill curate"""

from __future__ import annotations

import argparse
import shlex
from contextlib import closing
from dataclasses import fields

from tokenmill.cli import input_flags
from tokenmill.cli.tuning import tune_for_building
from tokenmill.curation.options import CurateOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The same command again continues an interrupted curation. With another threshold it "
        "decides again, without reading the text."
    )
    add = parser.add_argument
    paths = "files, folders or globs, in any format and compression; - is stdin"
    add("--input", nargs="+", action="extend", required=True, metavar="PATH", help=paths)
    add("--output", required=True, metavar="DIR", help="a folder or a URL for the verdicts")
    input_flags.add_arguments(parser, CurateOptions)


def run(args: argparse.Namespace) -> None:
    tune_for_building(args.workers, runs_user_code=args.filter is not None)
    from tokenmill.cli.progress import BuildProgress, tally_not_logged
    from tokenmill.cli.terminal import show
    from tokenmill.curation.curating import curate

    input_flags.find_filters_here(args)
    with closing(BuildProgress()) as progress, tally_not_logged():
        args.progress = progress
        options = {field.name: getattr(args, field.name) for field in fields(CurateOptions)}
        curation = curate(args.input, args.output, **options)
    for line in curation.summary:
        show(line)
    if args.write is not None:
        show(f"Wrote {curation.counts['kept']:,} records to {args.write}.")
    words = ["tokenmill", "preprocess", "--input", *args.input, "--curated", args.output]
    words += ["--tokenizer", "openai-community/gpt2", "--append-eod", "--output-prefix", "corpus"]
    if curation.counts["kept"]:
        show(f"Next: {shlex.join(words)}")
