"""tokenmill index"""

from __future__ import annotations

import argparse
import shlex

from tokenmill.cli.tuning import tune_for_building

FOLDER_HELP = "keep the index in this folder (default: beside the corpus, or else in the cache)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The same command again continues an interrupted build, indexes what was appended, and "
        "mends what is damaged."
    )
    parser.add_argument("corpus", metavar="CORPUS", help="the corpus's path without `.bin`")
    parser.add_argument("--folder", metavar="DIR", help=FOLDER_HELP)
    parser.add_argument("--workers", type=int, metavar="N", help="threads (default: all cores)")


def run(args: argparse.Namespace) -> None:
    tune_for_building(args.workers)
    from tokenmill.cli.terminal import show
    from tokenmill.retrieval.index import Index

    index = Index(args.corpus, folder=args.folder, workers=args.workers, check=True)
    size, folder = index.path.stat().st_size, ["--folder", args.folder] if args.folder else []
    show(f"{index.path}: {index.corpus.num_tokens:,} tokens in {size / 1e6:,.1f} MB")
    query = ["some text"] if index.corpus.tokenizer_fingerprint else ["--ids", "1,2,3"]
    show(f"Next: {shlex.join(['tokenmill', 'search', args.corpus, *query, *folder])}")
