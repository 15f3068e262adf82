"""tokenmill train"""

from __future__ import annotations

import argparse

from tokenmill.cli.experiment_flags import add_experiment_flags, chosen_name, chosen_overrides
from tokenmill.cli.tuning import tune_for_training
from tokenmill.core.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The same command again resumes the run from its newest checkpoint."
    parser.add_argument(
        "--run-dir",
        "--logdir",
        required=True,
        metavar="D",
        help="the folder for metrics and checkpoints",
    )
    add_experiment_flags(parser)
    parser.add_argument(
        "--allow-change", action="store_true", help="resume although the settings have changed"
    )


def run(args: argparse.Namespace) -> int:
    tune_for_training()
    from tokenmill.core.ranks import AnotherRankError, joined

    try:
        with joined():
            _train(args)
    except AnotherRankError as error:
        return error.exit_code
    return 0


def _train(args: argparse.Namespace) -> None:
    name, overrides = chosen_name(args), chosen_overrides(args)
    if name is None:
        raise ConfigError("no experiment is named. Give one that `tokenmill experiments` lists.")
    from tokenmill.experiments.registry import get_experiment, import_modules, run_experiment

    import_modules(args.modules)
    config = get_experiment(name, overrides, dataset=args.dataset)
    run_experiment(config, args.run_dir, allow_change=args.allow_change)
