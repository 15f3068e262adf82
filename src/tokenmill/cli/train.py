"""tokenmill train"""

from __future__ import annotations

import argparse

from tokenmill.cli.tuning import tune_for_training


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The same command again resumes the run from its newest checkpoint."
    parser.add_argument("experiment", metavar="NAME", help="an experiment, such as lm.gpt.Tiny")
    parser.add_argument(
        "--run-dir", required=True, metavar="D", help="the folder for metrics and checkpoints"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a setting, such as data.train=CORPUS or train.steps=100; may be repeated",
    )
    parser.add_argument(
        "--allow-change", action="store_true", help="resume although the settings have changed"
    )


def run(args: argparse.Namespace) -> None:
    tune_for_training()
    from tokenmill.experiments.registry import run_experiment

    run_experiment(args.experiment, args.run_dir, args.set, allow_change=args.allow_change)
