"""tokenmill preprocess"""

from __future__ import annotations

import argparse
import shlex
import sys
import time
from contextlib import closing
from dataclasses import fields
from typing import TYPE_CHECKING

from tokenmill.cli import input_flags, megatron_flags
from tokenmill.cli.tuning import tune_for_building
from tokenmill.prepare.options import BuildOptions

if TYPE_CHECKING:
    from tokenmill.prepare.build import Built

_COUNTS = {
    "skipped_records": "bad records skipped",
    "filtered_out": "left out by the filter or the preset",
    "empty_documents": "documents without tokens",
    "spelled_special_tokens": "special tokens spelled out in the text",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The same command again continues an interrupted build."
    add = parser.add_argument
    paths = "files, folders or globs, in any format and compression; - is stdin"
    add("--input", nargs="+", action="extend", required=True, metavar="PATH", help=paths)
    add("--output-prefix", required=True, metavar="P", help="writes the corpus P_KEY_document")
    add("--tokenizer", metavar="NAME_OR_PATH", help="a hub name, a folder or a tokenizer's file")
    input_flags.add_arguments(parser, BuildOptions)
    megatron_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    started = time.monotonic()
    tune_for_building(args.workers, runs_user_code=args.filter is not None)
    from tokenmill.cli.progress import BuildProgress
    from tokenmill.prepare.preprocess import preprocess
    from tokenmill.tokenizers.vocab_files import read_lines

    tokenizer, args.apply_template = megatron_flags.chosen_tokenizer(args)
    if args.tokenizer_type is not None:  # Megatron takes these where they have no effect.
        args.chat_template = args.chat_template if args.chat else None
        if not args.split_sentences:
            args.keep_newlines, args.lang = False, "english"
    if args.chat_template is not None and "{" not in args.chat_template:
        args.chat_template = "\n".join(read_lines(args.chat_template))
    if args.filter is not None and "" not in sys.path:
        sys.path.append("")  # As `python -m` does, find a module in the current folder.
    with closing(BuildProgress()) as progress:
        args.progress = progress
        options = {field.name: getattr(args, field.name) for field in fields(BuildOptions)}
        built = preprocess(args.input, args.output_prefix, tokenizer, **options)
    _summarize(built, time.monotonic() - started)


def _summarize(built: Built, seconds: float) -> None:
    from tokenmill.cli.terminal import show

    if built.engine is None:
        show("Already up to date.")
    else:
        show(f"Built in {seconds:.1f} s with the {built.engine} engine.")
    for corpus in built.corpora:
        show(f"{corpus.path}: {len(corpus):,} documents, {corpus.num_tokens:,} tokens")
        assert corpus.store.manifest is not None
        for name, count in corpus.store.manifest.counts.items():
            show(f"  {_COUNTS.get(name, name.replace('_', ' '))}: {count:,}")
    first = built.corpora[0]
    family = "glm" if "sop" in first.special_ids else "gpt"
    data = shlex.quote(f"data.train={first.path}")
    show(f"Next: tokenmill train lm.{family}.Tiny --run-dir runs/tiny --set {data}")
