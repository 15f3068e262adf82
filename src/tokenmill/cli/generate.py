"""tokenmill generate"""

from __future__ import annotations

import argparse

from tokenmill.cli.terminal import show

_OPTIONS = (
    ("max_new_tokens", int, "N", "stop after this many tokens (default: 100)"),
    ("temperature", float, "T", "0 always takes the likeliest token (default: 0.8)"),
    ("top_k", int, "K", "draw from this many of the likeliest tokens (default: 40)"),
    ("seed", int, "N", "another seed gives another sample (default: 0)"),
    ("tokenizer", str, "NAME_OR_PATH", "for a run on a bare Megatron pair, which stores none"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="D", help="the folder of a training run")
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="the text to continue")
    for name, parse, metavar, text in _OPTIONS:
        parser.add_argument(f"--{name.replace('_', '-')}", type=parse, metavar=metavar, help=text)


def run(args: argparse.Namespace) -> None:
    from tokenmill.train.decoding import generate

    given = {name: value for name, *_ in _OPTIONS if (value := getattr(args, name)) is not None}
    show(generate(args.run_dir, args.prompt, **given))
