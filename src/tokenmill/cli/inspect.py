"""tokenmill inspect"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.cli.terminal import show

_BAR_WIDTH = 40
_MAX_INPUTS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", metavar="CORPUS", help="the corpus's path without `.bin`")
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")
    parser.add_argument(
        "--document", type=int, metavar="N", help="show this document whole (the first is 0)"
    )


def run(args: argparse.Namespace) -> None:
    from tokenmill.corpus.corpus import Corpus

    facts = Corpus(args.corpus).describe(args.document)
    if args.json:
        show(json.dumps(facts, indent=1 if args.document is None else None))
    elif args.document is None:
        show("\n".join([*_overview(facts), *_histogram(facts["lengths"]), *_samples(facts)]))
    else:
        show(_heading(facts))
        show(_ids(facts) if facts["text"] is None else facts["text"])


def _overview(facts: dict[str, Any]) -> Iterator[str]:
    rows = [(key, f"{facts[key]:,}") for key in ("documents", "sequences", "tokens", "bytes")]
    rows.append(("dtype", facts["dtype"] + ", with a loss mask" * facts["loss_mask"]))
    if facts["multimodal"]:
        rows.append(("multimodal", "each sequence has a mode"))
    if (pairs := facts["pairs"]) != [facts["path"]]:
        rows.append(("shards", f"{len(pairs):,}: {pairs[0]} to {pairs[-1]}"))
    if facts["vocab_size"] is None:
        rows.append(("tokenizer", "unknown"))
    else:
        ids = f"{facts['vocab_size']:,} ids"
        rows.append(("tokenizer", f"{ids}, fingerprint {facts['tokenizer_fingerprint']}"))
        rows.append(("special ids", _pairs(facts["special_ids"])))
    for entry in facts["inputs"][:_MAX_INPUTS]:
        rows.append(("input", f"{entry['path'] or 'unknown'} ({entry['documents']:,} documents)"))
    if (more := len(facts["inputs"]) - _MAX_INPUTS) > 0:
        rows.append(("", f"and {more:,} more, which --json lists"))
    if facts["format_version"] is not None:
        rows.append(("options", _pairs(facts["options"])))
        rows.append(("build counts", _pairs(facts["counts"])))
    yield facts["path"] + " (a bare Megatron pair)" * (facts["format_version"] is None)
    yield from (f"  {label:<14}{value}" for label, value in rows)


def _pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items()) or "none"


def _histogram(lengths: dict[str, Any]) -> Iterator[str]:
    yield "\nTokens per document: min {min:,}, mean {mean:,.1f}, max {max:,}".format(**lengths)
    bins = lengths["histogram"]
    most = max(1, *(each["documents"] for each in bins))
    width = len(f"{bins[-1]['max']:,}")
    for each in bins:
        bar = "#" * -(-each["documents"] * _BAR_WIDTH // most)
        count = f"{each['documents']:>{len(f'{most:,}')},}"
        yield f"  {each['min']:>{width},} to {each['max']:>{width},}  {count} {bar}".rstrip()


def _samples(facts: dict[str, Any]) -> Iterator[str]:
    for sample in facts["samples"]:
        yield f"\n{_heading(sample)}"
        start = _ids(sample) if sample["text"] is None else repr(sample["text"])
        yield f"  {start}" + " ..." * (len(sample["ids"]) < sample["tokens"])


def _heading(document: dict[str, Any]) -> str:
    origin = f", from {document['path']}:{document['line']}" if document["path"] else ""
    return f"Document {document['document']}: {document['tokens']:,} tokens{origin}"


def _ids(document: dict[str, Any]) -> str:
    return " ".join(map(str, document["ids"]))
