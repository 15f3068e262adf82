"""tokenmill preprocess"""

from __future__ import annotations

import argparse
import shlex
import time
from contextlib import closing
from typing import TYPE_CHECKING

from tokenmill.cli import megatron_flags
from tokenmill.cli.tuning import tune_for_building

if TYPE_CHECKING:
    from tokenmill.prepare.build import Built

_COUNTS = {
    "skipped_records": "bad records skipped",
    "empty_documents": "documents without tokens",
    "spelled_special_tokens": "special tokens spelled out in the text",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The same command again continues an interrupted build."
    add = parser.add_argument
    add("--input", nargs="+", action="extend", required=True, metavar="PATH", help="JSON Lines")
    add("--output-prefix", required=True, metavar="P", help="writes the corpus P_KEY_document")
    add("--tokenizer", metavar="NAME_OR_PATH", help="a hub name, a folder or a tokenizer's file")
    add("--json-keys", nargs="+", default=["text"], metavar="KEY", help="(default: text)")
    add("--prepend-bos", action="store_true", help="start each document with the begin token")
    add("--append-eod", action="store_true", help="end each document with the end token")
    add("--eod-token", metavar="TOKEN", help="the end token, if not the tokenizer's own")
    add(
        "--literal-special-tokens",
        action="store_true",
        help="tokenize a spelled-out special token as ordinary text",
    )
    add("--on-bad-record", choices=["fail", "skip"], default="fail", help="(default: fail)")
    add("--workers", type=int, metavar="N", help="threads (default and most: one for each core)")
    add("--engine", choices=["auto", "reference"], default="auto", help="both give the same ids")
    add("--shard-tokens", type=int, metavar="N", help="start a new shard after N tokens")
    add(
        "--append-to-corpus", dest="append", action="store_true", help="add to a corpus that exists"
    )
    add("--overwrite", action="store_true", help="replace a corpus that exists")
    megatron_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    started = time.monotonic()
    tune_for_building(args.workers)
    from tokenmill.cli.progress import BuildProgress
    from tokenmill.prepare.preprocess import preprocess

    tokenizer, template = megatron_flags.chosen_tokenizer(args)
    with closing(BuildProgress()) as progress:
        built = preprocess(
            args.input,
            args.output_prefix,
            tokenizer,
            json_keys=args.json_keys,
            prepend_bos=args.prepend_bos,
            append_eod=args.append_eod,
            eod_token=args.eod_token,
            apply_template=template,
            literal_special_tokens=args.literal_special_tokens,
            on_bad_record=args.on_bad_record,
            workers=args.workers,
            engine=args.engine,
            shard_tokens=args.shard_tokens,
            append=args.append,
            overwrite=args.overwrite,
            progress=progress,
        )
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
    data = shlex.quote(f"data.train={built.corpora[0].path}")
    show(f"Next: tokenmill train lm.gpt.Tiny --run-dir runs/tiny --set {data}")
