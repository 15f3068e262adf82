"""tokenmill generate"""

from __future__ import annotations

import argparse
from pathlib import Path

from tokenmill.cli.experiment_flags import add_device_flag, add_import_flag
from tokenmill.cli.terminal import show

_OPTIONS = (
    ("max_new_tokens", int, "N", "stop a text or a blank after this many tokens (default: 100)"),
    ("temperature", float, "T", "0 always takes the likeliest token (default: 0.8)"),
    ("top_k", int, "K", "draw from this many of the likeliest tokens; 0 is all (default: 40)"),
    ("top_p", float, "P", "of those, from the fewest whose probability exceeds P (default: all)"),
    ("seed", int, "N", "another seed gives another sample (default: 0)"),
    ("beams", int, "K", "search with K hypotheses, in place of sampling"),
    ("length_normalization", float, "A", "with beams: more favours longer texts (default: 0)"),
    ("tokenizer", str, "NAME_OR_PATH", "a tokenizer, for a model that stores none"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="D", help="a run folder, a checkpoint or a hub name")
    parser.add_argument(
        "--prompt", required=True, metavar="TEXT", help="the text to continue; a GLM fills [MASK]"
    )
    for name, parse, metavar, text in _OPTIONS:
        parser.add_argument(f"--{name.replace('_', '-')}", type=parse, metavar=metavar, help=text)
    mark = "mark the stretches of the text that are in the run's data, as `search --spans` does"
    parser.add_argument("--attribute", action="store_true", help=mark)
    add_device_flag(parser)
    add_import_flag(parser)


def run(args: argparse.Namespace) -> None:
    from tokenmill.core.errors import ConfigError, TokenmillError, require_whole
    from tokenmill.decoding.beams import BeamSearch
    from tokenmill.decoding.generation import generate
    from tokenmill.experiments.registry import import_modules

    given = {name: value for name, *_ in _OPTIONS if (value := getattr(args, name)) is not None}
    if (alpha := given.pop("length_normalization", None)) is not None:
        if args.beams is None:
            raise ConfigError("--length-normalization ranks beams. Add --beams K, or leave it out.")
        require_whole(1, beams=args.beams)
        given["beams"] = BeamSearch(num_hyps_per_beam=args.beams, length_normalization=alpha)
    import_modules(args.modules)
    run_dir = _run_of(args.source) if args.attribute else None
    text = generate(args.source, args.prompt, device=args.device, **given)
    if run_dir is None:
        show(text)
        return
    from tokenmill.cli.search import quieten_loaders, show_spans
    from tokenmill.retrieval.searching import search

    quieten_loaders()
    try:
        result = search(run_dir[0], text, spans=True, limit=3, step=run_dir[1])
    except TokenmillError:
        show(text)
        raise
    show_spans(result)


def _run_of(source: str) -> tuple[Path, int | None]:
    """The model's run, and the step of its checkpoint: later ones have not taught it anything."""
    from tokenmill.core.errors import ConfigError
    from tokenmill.models.pretrained import find_pretrained

    if (found := find_pretrained(source)).run is None:
        raise ConfigError(
            f"--attribute searches a run's data, and {source} is not part of a run. Give the "
            "text to `tokenmill search CORPUS --spans` instead."
        )
    step = found.path.resolve().name.removeprefix("step-")
    return found.run, int(step) if step.isdecimal() else None
