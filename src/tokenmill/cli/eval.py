"""tokenmill eval"""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tokenmill.cli.experiment_flags import (
    SAMPLING,
    add_decoding_flags,
    add_device_flag,
    add_import_flag,
    chosen_decoding,
)
from tokenmill.cli.terminal import show
from tokenmill.cli.tuning import tune_for_training

if TYPE_CHECKING:
    from tokenmill.evaluate.scoring import Evaluation

_DECODING = SAMPLING | {"beams": int, "length_normalization": float, "coverage_penalty": float}
_SHOWN_OUTPUTS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Results are kept in D/eval, and are not computed again."
    add = parser.add_argument
    add("run_dir", metavar="D", help="the --run-dir of a run, which may still be training")
    add(
        "--on",
        action="append",
        default=[],
        metavar="SET",
        help="a set to score, such as test; may be repeated (default: the validation sets)",
    )
    add("--step", type=step, metavar="N", help='a checkpoint, or "best" (default: the newest)')
    add("--follow", action="store_true", help="take each checkpoint as it comes, to the run's end")
    add("--timeout", type=float, metavar="SECONDS", help="with --follow, wait no longer for one")
    add_device_flag(parser)
    add_import_flag(parser)
    add("--json", action="store_true", help="print a line of JSON for each checkpoint")
    decoding = parser.add_argument_group("decoding")
    add = decoding.add_argument
    add("--decode", action="store_true", help="also decode the experiment's prompts, or its sets")
    add(
        "--prompt", action="append", default=[], metavar="TEXT", help="decode this; may be repeated"
    )
    add_decoding_flags(decoding, _DECODING)


def step(text: str) -> int | str:
    return text if text == "best" else int(text)


def run(args: argparse.Namespace) -> None:
    tune_for_training()
    from tokenmill.evaluate.checkpoints import evaluate_run
    from tokenmill.experiments.registry import import_modules

    import_modules(args.modules)
    with _in_working_folder(args.run_dir) as run_dir:
        evaluate_run(
            run_dir,
            sets=args.on,
            step=args.step,
            follow=args.follow,
            timeout=args.timeout,
            decode=args.decode,
            prompts=args.prompt,
            device=args.device,
            on_result=_show_json if args.json else _show_text,
            **chosen_decoding(args, _DECODING),
        )


@contextmanager
def _in_working_folder(run_dir: str) -> Iterator[str]:
    """A user's own task may open relative paths. Gives the run's path as seen from there."""
    from tokenmill.core.remote import is_url
    from tokenmill.evaluate.rebuilding import other_working_folder
    from tokenmill.runs.folder import RunFolder

    record = None if is_url(run_dir) else RunFolder(run_dir).read_record()
    if record is None or (folder := other_working_folder(record)) is None:
        yield run_dir
        return
    here, absolute = os.getcwd(), os.path.abspath(run_dir)
    os.chdir(folder)
    try:
        yield absolute
    finally:
        os.chdir(here)


def _show_text(result: Evaluation) -> None:
    from tokenmill.train.evaluation import describe_scores

    for name, scores in result.scores.items():
        show(f"step {result.step}  {describe_scores(name, scores)}")
    is_a_set = any("bleu" in scores for scores in result.scores.values())
    for prompt, output in result.outputs[: _SHOWN_OUTPUTS if is_a_set else None]:
        show(f"step {result.step}  prompt: {prompt}\nstep {result.step}  output: {output}")
    if is_a_set and len(result.outputs) > _SHOWN_OUTPUTS:
        show(f"--json prints all {len(result.outputs):,} outputs.")


def _show_json(result: Evaluation) -> None:
    from tokenmill.runs.metrics import json_numbers

    scores = {name: json_numbers(values) for name, values in result.scores.items()}
    show(json.dumps({"step": result.step, "scores": scores, "outputs": result.outputs}))
