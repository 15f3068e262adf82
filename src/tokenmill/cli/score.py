"""tokenmill score"""

from __future__ import annotations

import argparse
import json
import math
from dataclasses import fields

from tokenmill.cli import input_flags
from tokenmill.cli.experiment_flags import add_device_flag, add_import_flag
from tokenmill.cli.terminal import show
from tokenmill.cli.tuning import tune_for_scoring
from tokenmill.readers.options import ReadOptions

_NAMES = "lambada, hellaswag, piqa, arc_easy, arc_challenge, winogrande, boolq, blimp or wikitext"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run folder, a checkpoint, an export or a hub name")
    text = "give the loss, perplexity and bits per byte on these"
    add("--text", nargs="+", metavar="FILE_OR_CORPUS", help=text)
    benchmark = f"{_NAMES}, from the hub or a file; or any NAME for questions of your own"
    add("--benchmark", nargs="+", default=[], metavar="NAME[=FILE]", help=benchmark)
    add("--shots", type=int, default=0, metavar="K", help="solved examples before each question")
    add("--limit", type=int, metavar="N", help="only the first questions or documents of each")
    add("--json-key", default="text", metavar="KEY", help="the field of --text (default: text)")
    add("--max-length", type=int, metavar="N", help="tokens read at once (default: the model's)")
    add("--tokenizer", metavar="NAME_OR_PATH", help="a tokenizer, for a model that stores none")
    add("--json", action="store_true", help="print one JSON object")
    add_device_flag(parser)
    add_import_flag(parser)
    input_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    tune_for_scoring()
    from tokenmill.evaluate.model_scores import score
    from tokenmill.experiments.registry import import_modules
    from tokenmill.runs.metrics import json_numbers

    import_modules(args.modules)
    names = ["text", "shots", "limit", "json_key", "max_length", "tokenizer", "device"]
    names += [field.name for field in fields(ReadOptions)]
    options = {name: getattr(args, name) for name in names}
    scores = score(args.model, benchmarks=args.benchmark, **options)
    if args.json:
        show(json.dumps({name: json_numbers(figures) for name, figures in scores.items()}))
        return
    for name, figures in scores.items():
        parts = [name.ljust(max(map(len, scores)))]
        for metric, value in figures.items():
            if not metric.endswith("_stderr"):
                parts.append(f"{metric} {value:{',' if isinstance(value, int) else ',.4f'}}")
            elif math.isfinite(value):
                parts[-1] += f" ± {value:.4f}"
        show("  ".join(parts))
