"""Experiments by name. Each is a function that returns a frozen config."""

from __future__ import annotations

import re
from collections.abc import Callable
from importlib import import_module
from typing import TypeVar

from tokenmill.core.errors import ConfigError, did_you_mean
from tokenmill.core.files import StrPath
from tokenmill.core.overrides import Overrides, override
from tokenmill.train.experiment import Experiment
from tokenmill.train.run import run
from tokenmill.train.run_folder import RunFolder

F = TypeVar("F", bound=Callable[[], Experiment])

_BUILT_IN = ("tokenmill.experiments.gpt",)
_REGISTRY: dict[str, Callable[[], Experiment]] = {}


def experiment(name: str) -> Callable[[F], F]:
    """Register the decorated function under `name`, of the form area.family.Name."""
    if not re.fullmatch(r"\w+(\.\w+){2,}", name):
        raise ConfigError(f"{name!r} cannot name an experiment. Use the form area.family.Name.")

    def register(function: F) -> F:
        if _REGISTRY.setdefault(name, function) is not function:
            raise ConfigError(f"there already is an experiment {name}. Choose another name.")
        return function

    return register


def experiment_names() -> list[str]:
    for module in _BUILT_IN:
        import_module(module)
    return sorted(_REGISTRY)


def get_experiment(name: str) -> Experiment:
    if name not in (names := experiment_names()):
        raise ConfigError(f"there is no experiment {name!r}. {did_you_mean(name, names)}")
    return _REGISTRY[name]()


def run_experiment(
    experiment: str | Experiment,
    run_dir: StrPath,
    overrides: Overrides = (),
    *,
    allow_change: bool = False,
) -> None:
    """Train `experiment`, a name or a config, in `run_dir`; or resume the run that is there.

    `overrides` is a mapping such as `{"train.steps": 100}`, or strings such as "train.steps=100".
    Resuming with other settings than steps, intervals and micro-batch needs `allow_change`.
    """
    config = get_experiment(experiment) if isinstance(experiment, str) else experiment
    run(override(config, overrides), RunFolder(run_dir), allow_change=allow_change)
