"""Experiments by name. Each is a function that returns a frozen config."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module, util
from itertools import permutations
from pathlib import Path
from typing import TypeVar

from tokenmill.core import overrides as changing
from tokenmill.core import remote
from tokenmill.core.config import flatten
from tokenmill.core.errors import ConfigError, did_you_mean, require_whole
from tokenmill.core.files import StrPath
from tokenmill.core.keys import digest
from tokenmill.core.overrides import Overrides, entries
from tokenmill.evaluate.during_runs import benchmarks_of
from tokenmill.experiments.lingvo_keys import own_key
from tokenmill.runs.folder import RunFolder
from tokenmill.runs.mirror import fetch_run, mirror_run
from tokenmill.tasks.multitask import MultiTask
from tokenmill.train.experiment import Experiment, recorded_experiment, within_task
from tokenmill.train.run import Branch, run

F = TypeVar("F", bound=Callable[[], Experiment])

_BUILT_IN = ("language_models", "mnist", "multitask", "tuning")
_LENGTHS = ("train.steps", "train.epochs")


@dataclass(frozen=True)
class _Entry:
    function: Callable[[], Experiment]
    datasets: Mapping[str, Overrides]


_REGISTRY: dict[str, _Entry] = {}


def experiment(name: str, *, datasets: Mapping[str, Overrides] | None = None) -> Callable[[F], F]:
    """Register the decorated function under `name`, of the form area.family.Name.

    `datasets` names the data that it can run on, each as the overrides that choose it.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w+(\.\w+){2,}", name):
        raise ConfigError(f"{name!r} cannot name an experiment. Use the form area.family.Name.")

    def register(function: F) -> F:
        if not function.__module__.startswith("tokenmill."):
            experiment_names()  # So that the error below is about the user's, not about ours.
        if _REGISTRY.setdefault(name, _Entry(function, datasets or {})).function is not function:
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
        import_module(f"tokenmill.experiments.{module}")
    return sorted(_REGISTRY)


def _entry(name: str) -> _Entry:
    if name not in (names := experiment_names()):
        raise ConfigError(
            f"there is no experiment {name!r}. {did_you_mean(name, names)} "
            "One of your own needs --import FILE."
        )
    return _REGISTRY[name]


def summary(name: str) -> str:
    """The first paragraph of the experiment's docstring, and its data sets."""
    entry = _entry(name)
    text = " ".join((inspect.getdoc(entry.function) or "").partition("\n\n")[0].split())
    return f"{text} Data sets: {', '.join(entry.datasets)}.".strip() if entry.datasets else text


def get_experiment(
    name: str, overrides: Overrides = (), *, dataset: str | None = None
) -> Experiment:
    """The config registered as `name`: on one of its named data sets, then with `overrides`."""
    entry = _entry(name)
    config = entry.function()
    if not isinstance(config, Experiment):
        raise ConfigError(
            f"the function of {name} returns {type(config).__name__}. Return an Experiment."
        )
    if dataset is not None and dataset not in entry.datasets:
        raise ConfigError(
            f"{name} has no data set {dataset!r}. {did_you_mean(dataset, entry.datasets)}"
        )
    chosen, given = [] if dataset is None else entries(entry.datasets[dataset]), entries(overrides)
    if any(key in _LENGTHS for key, _ in given):
        chosen = [(key, value) for key, value in chosen if key not in _LENGTHS]
    return override(config, [*chosen, *given])


def override(config: Experiment, overrides: Overrides) -> Experiment:
    """A copy of an experiment with new values, as `--set` gives them: `{"train.steps": 100}`, or
    strings such as "train.steps=100".
    """
    known = set(map(within_task, flatten(config)))
    keys_for = config.keys_for if isinstance(config, MultiTask) else lambda key: [key]
    changes = [
        (each, value) for key, value in entries(overrides) for each in keys_for(own_key(key, known))
    ]
    # The length that is given replaces the experiment's own, whichever way that is set.
    lengths = [
        (key.removesuffix(one) + other, None)
        for key, _ in changes
        for one, other in permutations(_LENGTHS)
        if within_task(key) == one
    ]
    return changing.override(config, [*lengths, *changes]).following([key for key, _ in changes])


def describe_run(experiment: str | Experiment, overrides: Overrides = (), *, ranks: int = 1) -> str:
    """What `tokenmill train --dry-run` prints: the parameters, the memory for each of `ranks`, the
    tokens, and each source's weight and passes. No weight is built, and nothing is written.
    """
    from tokenmill.tasks.sizing import describe  # Imports DTensor, which is slow to load.

    require_whole(1, ranks=ranks)
    config = get_experiment(experiment) if isinstance(experiment, str) else experiment
    return "\n".join(describe(override(config, overrides), ranks))


def run_experiment(
    experiment: str | Experiment | None,
    run_dir: StrPath,
    overrides: Overrides = (),
    *,
    allow_change: bool = False,
    branch_from: StrPath | None = None,
    step: int | None = None,
) -> None:
    """Train `experiment`, a name or a config, in `run_dir`; or resume the run that is there.

    `overrides` is a mapping such as `{"train.steps": 100}`, or strings such as "train.steps=100".
    Resuming with other settings than steps, intervals and micro-batch needs `allow_change`.
    A new run may `branch_from` another at the checkpoint of `step`, or its newest, with its
    optimizer and its place in the data. An `experiment` of None then stands for that run's.
    """
    folder = RunFolder(fetch_run(run_dir))
    if branch_from is None and (step is not None or experiment is None):
        raise ConfigError(
            "--step, and a run without an experiment's name, need --from RUN. Add it."
        )
    branch, config = None, get_experiment(experiment) if isinstance(experiment, str) else experiment
    if branch_from is not None:
        branch = _branch(branch_from, step, folder)
        record = branch.folder.read_record()
        assert record is not None
        experiment_names()  # Loads the classes that its config names.
        config = config or recorded_experiment(record)
    assert config is not None
    configured = override(config, overrides)
    run(configured, folder, allow_change=allow_change, branch=branch, benchmarks_of=benchmarks_of)
    mirror_run(folder.path)  # A kill may have come between the last checkpoint and its upload.


def _branch(run_dir: StrPath, step: int | None, target: RunFolder) -> Branch:
    if step is not None:
        require_whole(1, step=step)
    is_new = not target.checkpoints.steps()  # Later the first run may lose that checkpoint.
    if remote.is_url(run_dir) and step is not None and is_new:
        name = target.checkpoints.folder(step).name
        fetch_run(f"{os.fspath(run_dir).rstrip('/')}/checkpoints/{name}", existing=True)
    source = RunFolder(fetch_run(run_dir, existing=True))
    if source.path.resolve() == target.path.resolve():
        raise ConfigError(f"--from and --run-dir are both {run_dir}. Give the branch a new folder.")
    if is_new or not source.has_begun():
        source.newest_checkpoint()  # Says why if there is none.
    steps = source.checkpoints.steps()
    if is_new and step not in (None, *steps):
        raise ConfigError(
            f"{run_dir} has no checkpoint of step {step}. Give --step one of "
            f"{', '.join(map(str, steps))}; train.keep_checkpoints says how many are kept."
        )
    return Branch(source, step or max(steps, default=0))
