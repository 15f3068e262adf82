"""tokenmill experiments"""

from __future__ import annotations

import argparse

from tokenmill.cli.experiment_flags import add_experiment_flags, chosen_name, chosen_overrides
from tokenmill.cli.terminal import show
from tokenmill.core.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without NAME it lists them. What it shows of one is a valid --set-file."
    add_experiment_flags(parser)
    parser.add_argument(
        "--diff", metavar="OTHER", help="show what differs from NAME, with its changes, to OTHER"
    )


def run(args: argparse.Namespace) -> None:
    from tokenmill.experiments import registry

    name, overrides = chosen_name(args), chosen_overrides(args)
    if name is None and (overrides or args.diff or args.dataset):
        raise ConfigError("--set, --dataset and --diff are about one experiment. Name it.")
    registry.import_modules(args.modules)
    if name is None:
        names = registry.experiment_names()
        for each in names:
            show(f"{each:{max(map(len, names))}}  {registry.summary(each)}".rstrip())
        return

    from tokenmill.core.config import describe_changes, diff
    from tokenmill.core.config_text import spell, to_text
    from tokenmill.experiments.derived import derived_values

    config = registry.get_experiment(name, overrides, dataset=args.dataset)
    if args.diff:
        changes = diff(config, registry.get_experiment(args.diff))
        show(f"{name} -> {args.diff}\n{describe_changes(changes) or '  (no difference)'}")
        return
    show(f"# {name}: {registry.summary(name)}\n{to_text(config)}")
    if derived := derived_values(config):
        show("\n# These follow from the above, as do the sizes that the data decides:")
        show("\n".join(f"# {key} : {spell(value)}" for key, value in derived.items()))
