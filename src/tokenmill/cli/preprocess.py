"""tokenmill preprocess"""

from __future__ import annotations

import argparse
import os
import shlex
import time
from contextlib import closing
from dataclasses import fields
from typing import TYPE_CHECKING

from tokenmill.cli import input_flags, megatron_flags
from tokenmill.cli.tuning import tune_for_building
from tokenmill.prepare.options import BuildOptions

if TYPE_CHECKING:
    from tokenmill.corpus.corpus import Corpus
    from tokenmill.prepare.build import Built
    from tokenmill.tokenizers.base import Tokenizer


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
    from tokenmill.cli.progress import BuildProgress, tally_not_logged
    from tokenmill.prepare.preprocess import preprocess
    from tokenmill.tokenizers.loading import load_tokenizer
    from tokenmill.tokenizers.vocab_files import read_lines

    named, args.apply_template = megatron_flags.chosen_tokenizer(args)
    tokenizer = load_tokenizer(named)
    if args.tokenizer_type is not None:  # Megatron takes these where they have no effect.
        args.chat_template = args.chat_template if args.chat else None
        if not args.split_sentences:
            args.keep_newlines, args.lang = False, "english"
    if args.chat_template is not None and "{" not in args.chat_template:
        args.chat_template = "\n".join(read_lines(args.chat_template))
    input_flags.find_filters_here(args)
    with closing(BuildProgress()) as progress, tally_not_logged():
        args.progress = progress
        options = {field.name: getattr(args, field.name) for field in fields(BuildOptions)}
        built = preprocess(args.input, args.output_prefix, tokenizer, **options)
    _summarize(built, tokenizer, named, time.monotonic() - started)


def _summarize(built: Built, tokenizer: Tokenizer, named: object, seconds: float) -> None:
    from tokenmill.cli.terminal import show
    from tokenmill.prepare.selection import describe_count

    if built.engine is None:
        show("Already up to date.")
    else:
        show(f"Built in {seconds:.1f} s with the {built.engine} engine.")
    for line in built.summary:
        show(line)
    for corpus in built.corpora:
        show(f"{corpus.path}: {len(corpus):,} documents, {corpus.num_tokens:,} tokens")
        assert corpus.store.manifest is not None
        for name, count in corpus.store.manifest.counts.items():
            show(f"  {describe_count(name)}: {count:,}")
    show(f"Next: {shlex.join(_next_command(built.corpora[0], tokenizer, named))}")


def _next_command(corpus: Corpus, tokenizer: Tokenizer, named: object) -> list[str]:
    """Blank infilling suits the tokenizers of GLM, BERT and T5. Masked documents stay whole."""
    assert corpus.store.manifest is not None
    family, keys = "fast", [f"data.train={corpus.path}"]
    fills = corpus.special_ids.keys() >= {"cls", "mask"}
    is_model = isinstance(named, str) and (
        os.path.isfile(os.path.join(named, "config.json")) or not os.path.exists(named)
    )
    if corpus.store.manifest.chat_options and is_model:
        given = ["--set", keys[0], "--set", f"model.init_from={named}"]
        return ["tokenmill", "train", "tune.chat.LoRA", "--run-dir", "runs/chat", *given]
    if corpus.store.manifest.chat_options:
        family = "llama"
    elif fills or tokenizer.token_to_id("<extra_id_0>") is not None:
        family = "glm"
    if family != "glm" and corpus.loss_mask(0) is not None:
        keys += ["data.packing=whole", "data.isolate_documents=true"]
    settings = [word for key in keys for word in ("--set", key)]
    return ["tokenmill", "train", f"lm.{family}.Tiny", "--run-dir", "runs/tiny", *settings]
