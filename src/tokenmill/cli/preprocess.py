"""tokenmill preprocess"""

from __future__ import annotations

import argparse
import shlex
import sys
import time
from contextlib import closing
from typing import TYPE_CHECKING

from tokenmill.cli import input_flags, megatron_flags
from tokenmill.cli.tuning import tune_for_building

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
    add("--json-keys", nargs="+", metavar="KEY", help="keys or columns (default: text)")
    add("--prepend-bos", action="store_true", help="start each document with the begin token")
    add("--append-eod", action="store_true", help="end each document with the end token")
    add("--eod-token", metavar="TOKEN", help="the end token, if not the tokenizer's own")
    add(
        "--literal-special-tokens",
        action=argparse.BooleanOptionalAction,
        help="tokenize a spelled-out special token as ordinary text (default: only for GLM's)",
    )
    add(
        "--on-bad-record",
        choices=["fail", "skip"],
        default="fail",
        help="stop (the default), or skip and count",
    )
    add("--workers", type=int, metavar="N", help="threads (default: enough for every core)")
    add(
        "--engine",
        choices=["auto", "reference"],
        default="auto",
        help="auto (the default) is faster, with the same ids",
    )
    add("--ray-address", metavar="ADDRESS", help="build on Ray: HOST:PORT, auto, or local")
    add("--shard-tokens", type=int, metavar="N", help="start a new shard after N tokens")
    add("--append-to-corpus", dest="append", action="store_true", help="add to an existing corpus")
    add("--overwrite", action="store_true", help="replace a corpus that exists")
    input_flags.add_arguments(parser)

    add = parser.add_argument_group("from records to documents").add_argument
    add("--prompt-key", metavar="KEY", help="put this key's text first, without loss")
    add("--chat", action="store_true", help="the key (default: messages) holds conversations")
    add("--chat-template", metavar="FILE", help="Jinja, in place of the tokenizer's template")
    add("--preset", metavar="NAME", help="one of GLM's readers, such as wudao, pile or keys")
    add("--filter", metavar="NAME", help="keep what english, or your MODULE:FUNCTION, accepts")
    add("--split-sentences", action="store_true", help="a sequence per sentence, by NLTK's Punkt")
    add("--keep-newlines", action="store_true", help="keep the white space between sentences")
    add("--lang", default="english", help="Punkt's language (default: english)")
    add("--presplit-sentences", action="store_true", help="a sequence per line of the text")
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
    options = {k: v for k, v in vars(args).items() if k in (preprocess.__kwdefaults__ or ())}
    with closing(BuildProgress()) as progress:
        built = preprocess(args.input, args.output_prefix, tokenizer, progress=progress, **options)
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
