"""The flags of Megatron's `preprocess_data.py` that `tokenmill preprocess` takes as well."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenmill.tokenizers.base import Tokenizer

_NO_EFFECT_NUMBERS = (
    "--chunk-size",
    "--log-interval",
    "--max-documents",
    "--null-tokenizer-pad-id",
    "--partitions",
    "--padded-vocab-size",
    "--vocab-extra-ids",
)
_NO_EFFECT_SWITCHES = (
    "--keep-sequential-samples",
    "--no-pad-vocab-size",
    "--tokenizer-hf-no-use-fast",
    "--use-gigatoken",
)
_TUNING = ("--find-optimal-num-workers", "--workers-to-check")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ignored = ", ".join(sorted((*_NO_EFFECT_NUMBERS, *_NO_EFFECT_SWITCHES, *_TUNING)))
    add = parser.add_argument_group(
        "Megatron's flags", f"These are accepted too, and change nothing: {ignored}."
    ).add_argument
    add("--tokenizer-type", metavar="TYPE", help="instead of --tokenizer; applies its template")
    add("--vocab-file", "--vocab", metavar="FILE", help="vocab.json or vocab.txt")
    add("--merge-file", metavar="FILE", help="merges.txt")
    add("--tokenizer-model", metavar="NAME_OR_PATH", help="a file, a folder or a hub name")
    add(
        "--tokenizer-hf-no-include-special-tokens",
        action="store_true",
        help="leave out the template, such as [CLS] ... [SEP]",
    )
    add("--vocab-size", type=int, metavar="N", help="for NullTokenizer and TikTokenizer")
    add("--tokenizer-special-tokens", nargs="+", metavar="TOKEN", help="added to the vocabulary")
    add("--tokenizer-metadata", metavar="FILE", help="checked against the type")
    add(
        "--tiktoken-pattern",
        choices=["v1", "v2"],
        help="how text is split (default: v2)",
    )
    add(
        "--tiktoken-num-special-tokens",
        type=int,
        metavar="N",
        help="reserved (default: 1000)",
    )
    add(
        "--null-tokenizer-eod-id",
        type=int,
        metavar="ID",
        help="end id (default: the last)",
    )
    for flag, meaning in {
        "--tokenizer-sentencepiece-legacy": "allow --tokenizer-special-tokens",
        "--no-tokenizer-sentencepiece-ignore-extra-whitespaces": "keep runs of spaces",
        "--trust-remote-code": "refused if the tokenizer has code: none is ever run",
    }.items():
        add(flag, action="store_true", default=None, help=meaning)
    add(_TUNING[0], action="store_true", help=argparse.SUPPRESS)
    add(_TUNING[1], type=int, nargs="+", help=argparse.SUPPRESS)
    add("--dataset-impl", default="mmap", metavar="mmap", help="the only format written")
    for flag in _NO_EFFECT_NUMBERS:
        add(flag, type=int, help=argparse.SUPPRESS)
    for flag in _NO_EFFECT_SWITCHES:
        add(flag, action="store_true", help=argparse.SUPPRESS)


def chosen_tokenizer(args: argparse.Namespace) -> tuple[Tokenizer | str, bool]:
    """The tokenizer that the flags name, and whether to apply its template."""
    from dataclasses import fields

    from tokenmill.core.errors import ConfigError
    from tokenmill.tokenizers.megatron import MegatronFlags, flag_of, megatron_tokenizer

    if args.dataset_impl != "mmap":
        raise ConfigError(
            f"--dataset-impl {args.dataset_impl} is not written, and today's Megatron cannot read "
            "it. Pass --dataset-impl mmap, or leave the flag out."
        )
    if args.find_optimal_num_workers:
        from tokenmill.cli.terminal import tell

        tell("warning: no search for workers is run: one for each core builds the whole input.")
    given = {f.name: v for f in fields(MegatronFlags) if (v := getattr(args, f.name)) is not None}
    if args.tokenizer is not None:
        if given:
            flag = flag_of(next(iter(given)))
            raise ConfigError(f"--tokenizer and {flag} both choose the tokenizer. Pass only one.")
        return args.tokenizer, False
    if args.tokenizer_type is None:
        raise ConfigError(
            "No tokenizer is named. Pass --tokenizer, or Megatron's --tokenizer-type."
        )
    template = not args.tokenizer_hf_no_include_special_tokens
    return megatron_tokenizer(MegatronFlags(**given)), template
