"""tokenmill train"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from tokenmill.cli.experiment_flags import add_experiment_flags, chosen_name, chosen_overrides
from tokenmill.cli.tuning import tune_for_training
from tokenmill.core.errors import ConfigError

if TYPE_CHECKING:
    from tokenmill.train.experiment import Experiment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The same command again resumes the run from its newest checkpoint."
    parser.add_argument(
        "--run-dir",
        "--logdir",
        metavar="D",
        help="the folder for metrics and checkpoints",
    )
    add_experiment_flags(parser)
    parser.add_argument(
        "--allow-change", action="store_true", help="resume although the settings have changed"
    )
    branch = "start from a checkpoint of this run, with its optimizer and its place in the data"
    parser.add_argument("--from", dest="branch_from", metavar="RUN", help=branch)
    parser.add_argument("--step", type=int, metavar="N", help="which one (default: the newest)")
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="only print the parameters, memory, tokens and passes",
    )
    parser.add_argument(
        "--ranks", type=int, metavar="N", help="for --dry-run (default: the launcher's, or 1)"
    )


def run(args: argparse.Namespace) -> int:
    tune_for_training()
    from tokenmill.core.ranks import AnotherRankError, joined

    if args.dry_run:
        _describe(args)
        return 0
    if args.ranks is not None:
        raise ConfigError("--ranks is for --dry-run. To train on several, start it with torchrun.")
    if args.run_dir is None:
        raise ConfigError("--run-dir is required. Name the folder for metrics and checkpoints.")
    try:
        with joined():
            _train(args)
    except AnotherRankError as error:
        return error.exit_code
    return 0


def _train(args: argparse.Namespace) -> None:
    inherits = args.branch_from is not None and not (chosen_name(args) or args.dataset)
    config, overrides = (None, chosen_overrides(args)) if inherits else (_chosen(args), [])
    from tokenmill.experiments.registry import import_modules, run_experiment

    import_modules(args.modules)
    branch = {"branch_from": args.branch_from, "step": args.step}
    run_experiment(config, args.run_dir, overrides, allow_change=args.allow_change, **branch)


def _describe(args: argparse.Namespace) -> None:
    from tokenmill.cli.terminal import show
    from tokenmill.core.ranks import find_share
    from tokenmill.experiments.registry import describe_run

    if (share := find_share(None, None)).rank == 0:
        ranks = share.world_size if args.ranks is None else args.ranks
        for line in describe_run(_chosen(args), ranks=ranks).splitlines():
            show(line)


def _chosen(args: argparse.Namespace) -> Experiment:
    name, overrides = chosen_name(args), chosen_overrides(args)
    if name is None:
        raise ConfigError("no experiment is named. Give one that `tokenmill experiments` lists.")
    from tokenmill.experiments.registry import get_experiment, import_modules

    import_modules(args.modules)
    return get_experiment(name, overrides, dataset=args.dataset)
