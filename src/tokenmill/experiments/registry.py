"""Experiments by name. Each is a function that returns a frozen config."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable
from importlib import import_module, util
from pathlib import Path
from typing import TypeVar

from tokenmill.core.errors import ConfigError, did_you_mean
from tokenmill.core.files import StrPath
from tokenmill.core.keys import digest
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


def import_modules(names: Iterable[str]) -> None:
    """Run the user's own modules, each once, so that they register their experiments.

    A name is a .py file, or a module that is installed or lies in the current folder.
    """
    for name in names:
        if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
            _import_file(Path(name))
            continue
        _add_to_path(Path.cwd())
        try:
            import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise ConfigError(
                f"there is no module {name}. Give --import a module's name, or a .py file."
            ) from None


def _import_file(path: Path) -> None:
    file = path.resolve()
    if file.suffix != ".py" or not file.is_file():
        raise ConfigError(f"{path} is not a .py file. Give --import one, or a module's name.")
    _add_to_path(file.parent)  # As for a script: it may import its neighbours, and they it.
    name = file.stem.replace(".", "_")
    if name in sys.modules or util.find_spec(name):
        spec = sys.modules[name].__spec__ if name in sys.modules else util.find_spec(name)
        if spec is None or Path(spec.origin or "").resolve() != file:
            name += "_" + digest(str(file))  # A user's `random.py` must not replace Python's.
    if name not in sys.modules:
        spec = util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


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
