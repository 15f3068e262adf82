"""tokenmill train-tokenizer"""

from __future__ import annotations

import argparse
import shlex

from tokenmill.cli import input_flags

_KINDS = ("bpe", "wordpiece", "unigram", "sentencepiece", "sentencepiece-bpe")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", nargs="+", action="extend", required=True, metavar="PATH", help="text to learn")
    add("--output", required=True, metavar="DIR", help="the folder to give to --tokenizer")
    add("--vocab-size", type=int, required=True, metavar="N", help="special tokens included")
    add(
        "--kind",
        choices=_KINDS,
        default="bpe",
        help="the model (default: bpe, on bytes as in GPT-2)",
    )
    add("--special-tokens", nargs="+", default=[], metavar="TOKEN", help="added to the kind's own")
    add("--lowercase", action="store_true", help="make a tokenizer that lower-cases text")
    add(
        "--json-keys",
        nargs="+",
        default=["text"],
        metavar="KEY",
        help="keys or columns (default: text)",
    )
    add("--max-documents", type=int, metavar="N", help="learn from the first N only")
    add(
        "--on-bad-record",
        choices=["fail", "skip"],
        default="fail",
        help="stop (the default), or skip and count",
    )
    add("--overwrite", action="store_true", help="replace a tokenizer that exists")
    input_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from tokenmill.cli.terminal import show
    from tokenmill.tokenizers.training_inputs import train_tokenizer

    options = {name: value for name, value in vars(args).items() if name not in ("input", "run")}
    tokenizer = train_tokenizer(args.input, **options)
    show(f"{args.output}: {args.kind} with {tokenizer.vocab_size:,} tokens")
    call = ["--input", *args.input, "--output-prefix", "corpus", "--tokenizer", args.output]
    if args.json_keys != ["text"]:
        call += ["--json-keys", *args.json_keys]
    if args.on_bad_record == "skip":
        call += ["--on-bad-record", "skip"]
    call += input_flags.given(args)
    show(f"Next: tokenmill preprocess {shlex.join(call)} --append-eod")
