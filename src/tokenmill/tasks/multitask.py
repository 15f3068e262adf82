"""Several tasks in one run. Each step trains one, on its own batch and with its own optimizer."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, cast

from tokenmill.core.config import kind, require
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import read_json, write_json
from tokenmill.core.keys import derive_key
from tokenmill.core.ranks import current_ranks
from tokenmill.models.base import LanguageModel
from tokenmill.models.hf import HFModel
from tokenmill.runs.checkpoints import Write
from tokenmill.runs.checksums import is_saved, verify_file
from tokenmill.runs.figures import Weight
from tokenmill.tasks.sharing import share
from tokenmill.tasks.task_schedules import Constant, TaskSchedule
from tokenmill.tokenizers.base import require_same_tokenizer
from tokenmill.train.driver import TorchDriver
from tokenmill.train.evaluation import Sets, group_of
from tokenmill.train.experiment import Batches, Experiment, Job
from tokenmill.train.loop import Batch, Sums, Update

_INHERITED = ("train", "theta", "checks", "placement")


@kind("multitask")
@dataclass(frozen=True, kw_only=True)
class MultiTask(Experiment):
    """Two or more named experiments in one run. Each step trains one of them, with its own
    optimizer, and `shared` names the modules that they have in common.

    Steps, the rate's schedule, evaluations and checkpoints follow the run's `train`. A task
    inherits each key of `train`, `theta`, `checks` and `placement` that it leaves at the class's
    default.
    """

    tasks: dict[str, Experiment]
    # A name for each shared module, and its places: a task, or "TASK.MODULE".
    shared: dict[str, tuple[str, ...]] = field(default_factory=dict)
    task_schedule: TaskSchedule = field(default_factory=Constant)

    def __post_init__(self) -> None:
        super().__post_init__()
        names = list(self.tasks)
        valid = len(names) > 1 and all(name.isidentifier() for name in names)
        require(valid, "tasks", names, "two or more, each named like a variable")
        require(not self.train.epochs, "train.epochs", self.train.epochs, "none, and train.steps")
        require(self.train.lr > 0, "train.lr", self.train.lr, "a number above 0")
        for name, task in self.tasks.items():
            single = isinstance(task, Experiment) and not isinstance(task, MultiTask)
            require(single, f"tasks.{name}", type(task).__name__, "an experiment of one task")
            skipped = getattr(getattr(task, "data", None), "skip_steps", ())
            require(not skipped, f"tasks.{name}.data.skip_steps", skipped, "[]: it is for one task")
            scored = task.train.benchmarks or self.train.benchmarks
            require(not scored, "train.benchmarks", scored, "[]: it is for one task")
            device, wanted = task.train.device, "auto, and set train.device for all tasks"
            require(device == "auto", f"tasks.{name}.train.device", device, wanted)
        for name, places in self.shared.items():
            require(not isinstance(places, str), f"shared.{name}", places, "a list of places")
            require(len(places) != 1, f"shared.{name}", places, "two places or more, or []")
        self.task_schedule.check(names)

    def keys_for(self, key: str) -> list[str]:
        """A key that only the tasks have, such as `data.train`, is meant for them all."""
        section = key.partition(".")[0]
        if hasattr(self, section):
            return [key]
        having = [name for name, task in self.tasks.items() if hasattr(task, section)]
        return [f"tasks.{name}.{key}" for name in having] or [key]

    def following(self, given: Collection[str]) -> MultiTask:
        tasks = {
            name: task.following([key.removeprefix(f"tasks.{name}.") for key in given])
            for name, task in self.tasks.items()
        }
        return replace(self, tasks=tasks)

    def inherited(self) -> dict[str, Experiment]:
        """The tasks as they are trained."""
        tasks = {}
        for name, task in self.tasks.items():
            sections = {}
            for section in _INHERITED:
                child = getattr(task, section)
                own = {
                    key.name: value
                    for key in fields(child)
                    if (value := getattr(child, key.name)) not in (key.default, {})
                    and key.name not in ("steps", "epochs")
                }
                sections[section] = replace(getattr(self, section), **own)
            tasks[name] = replace(task, seed=derive_key(self.seed, name, task.seed), **sections)
        return tasks

    def refuse_split_weights(self, ranks: int) -> None:
        layouts = [each.parallel for each in (self, *self.tasks.values())]
        if ranks > 1 and any(layout.splits_weights for layout in layouts):
            raise ConfigError(
                "several tasks need whole weights on each rank. Unset parallel.shard and "
                "parallel.tensor."
            )

    def prepare(self) -> Job:
        self.refuse_split_weights(current_ranks().size)
        jobs = {name: _prepare(name, task) for name, task in self.inherited().items()}
        drivers = self._drivers(jobs)
        turns = _Turns({name: job.batches for name, job in jobs.items()}, self)
        rates = {name: job.config.train.lr / self.train.lr for name, job in jobs.items()}
        # Inherited values are not recorded for each task, or a longer run would count as changed.
        tasks = {
            name: replace(
                job.config, **{key: getattr(self.tasks[name], key) for key in ("seed", *_INHERITED)}
            )
            for name, job in jobs.items()
        }
        first = jobs[min(jobs)]
        return Job(
            config=replace(self, tasks=tasks),
            driver=_MultiDriver(drivers, rates, turns),
            batches=turns,
            tasks=jobs,
            eval_sets=_named_sets({name: job.eval_sets for name, job in jobs.items()}),
            test_sets=_named_sets({name: job.test_sets for name, job in jobs.items()}),
            set_weights=self._set_weights(jobs),
            set_notes=[f"In {name}: {x}" for name, job in jobs.items() for x in job.set_notes],
            warnings=lambda: [
                f"in {name}, {x}" for name, job in jobs.items() for x in job.warnings()
            ],
            passes=partial(_passes, jobs),
            decode_prompts=first.decode_prompts,
            fingerprints={
                f"tasks.{name}.{key}": content
                for name, job in jobs.items()
                for key, content in job.fingerprints.items()
            },
            tokenizer=first.tokenizer,
            special_ids=first.special_ids,
            text_format=first.text_format,
            drops=lambda: [f"in {name}, {x}" for name, job in jobs.items() for x in job.drops()],
            summary="; ".join(f"{name}: {job.summary}" for name, job in jobs.items()),
        )

    def _set_weights(self, jobs: Mapping[str, Job]) -> dict[str, float]:
        """Tasks count by their weights, if those are constant: the best score needs one scale."""
        schedule = self.task_schedule
        if not isinstance(schedule, Constant):
            if not any(job.set_weights for job in jobs.values()):
                return {}
            schedule = Constant()
        shares, weights = schedule.shares(list(jobs), 0, {}), {}
        for task, job in jobs.items():
            names = [*job.eval_sets, *job.test_sets]
            sizes = Counter(map(group_of, names))
            for name in names:
                own = job.set_weights.get(name, 1 / sizes[group_of(name)])
                weights[_set_name(task, name)] = shares[task] * own
        # A group that only tasks of weight 0 have is scored all the same.
        counted = {group_of(name) for name, weight in weights.items() if weight}
        return {name: weight for name, weight in weights.items() if group_of(name) in counted}

    def _drivers(self, jobs: Mapping[str, Job]) -> dict[str, TorchDriver]:
        tasks = {name: cast(TorchDriver, job.driver).task for name, job in jobs.items()}
        models = {name: task.model for name, task in tasks.items()}
        for name, places in self.shared.items():
            if places:
                share(models, name, places)
        by_embedding: dict[int, list[tuple[str, str]]] = {}
        for name, job in jobs.items():
            if job.tokenizer and isinstance(model := models[name], LanguageModel):
                table = model.inner.get_input_embeddings() if isinstance(model, HFModel) else None
                weight = model.output_weight if table is None else table.weight
                sharing = by_embedding.setdefault(id(weight), [])
                sharing.append((f"tasks.{name}", job.tokenizer.fingerprint))
        for sharing in by_embedding.values():
            fix = "They share their embeddings: use corpora of one tokenizer, or share less"
            require_same_tokenizer(sharing, fix, ConfigError)
        # Anew, since the first drivers' optimizers hold the weights that sharing replaced.
        return {name: TorchDriver(tasks[name], job.config) for name, job in jobs.items()}


def _prepare(name: str, task: Experiment) -> Job:
    try:
        return task.prepare()
    except ConfigError as error:
        raise ConfigError(f"in tasks.{name}, {error}") from error


def _passes(jobs: Mapping[str, Job], steps: int) -> str:
    """Nothing is known of steps to come, whose tasks are yet to be drawn."""
    known = {} if steps else {name: job.passes(0) for name, job in jobs.items()}
    return "; ".join(f"in {name}, {passes}" for name, passes in known.items() if passes)


def _set_name(task: str, name: str) -> str:
    """A task's `valid` becomes `valid/TASK`, and its `valid/web` becomes `valid/TASK/web`."""
    group, slash, rest = name.partition("/")
    return f"{group}/{task}{slash}{rest}"


def _named_sets(sets: Mapping[str, Sets]) -> Sets:
    def tagged(task: str, batches: Callable[[], Iterable[Batch]]) -> Iterator[Batch]:
        return ({"task": task, "batch": batch} for batch in batches())

    return {
        _set_name(task, name): partial(tagged, task, batches)
        for task, own in sets.items()
        for name, batches in own.items()
    }


class _Turns:
    """The batch of each step's task. The position includes the scores that the schedule reads."""

    def __init__(self, batches: Mapping[str, Batches], config: MultiTask) -> None:
        self._batches = batches
        self._config = config
        self._step = 0
        self._scores: dict[str, dict[str, float]] = {}  # By set.

    def observe(self, set_name: str, scores: Mapping[str, float]) -> None:
        self._scores[set_name] = {k: value for k, value in scores.items() if math.isfinite(value)}

    def _scores_of(self, task: str) -> dict[str, float]:
        sets = [x for name, x in sorted(self._scores.items()) if name.split("/")[1:2] == [task]]
        return {key: fmean(x[key] for x in sets if key in x) for scores in sets for key in scores}

    def __iter__(self) -> Iterator[Batch]:
        streams = {name: iter(batches) for name, batches in self._batches.items()}
        schedule, seed = self._config.task_schedule, self._config.seed
        while True:
            self._step += 1
            scores = {name: self._scores_of(name) for name in streams}
            task = schedule.task_at(list(streams), seed, self._step, scores)
            yield {"task": task, "batch": next(streams[task])}

    def state_dict(self) -> dict[str, Any]:
        positions = {name: batches.state_dict() for name, batches in self._batches.items()}
        return {"step": self._step, "scores": dict(self._scores), "tasks": positions}

    def load_state_dict(self, state: Mapping[str, Any], *, allow_change: bool = False) -> None:
        self._step, self._scores = state["step"], dict(state["scores"])
        for name, batches in self._batches.items():
            batches.load_state_dict(state["tasks"][name], allow_change=allow_change)


class _MultiDriver:
    def __init__(
        self, drivers: Mapping[str, TorchDriver], rates: Mapping[str, float], turns: _Turns
    ) -> None:
        self.drivers = drivers
        self._rates = rates
        self._turns = turns

    def train_step(self, batch: Batch, step: int, lr: float) -> Update:
        task = batch["task"]
        update = self.drivers[task].train_step(batch["batch"], step, lr * self._rates[task])
        return replace(update, metrics={**update.metrics, f"loss/{task}": update.metrics["loss"]})

    def before_evaluation(self) -> None:
        for driver in self.drivers.values():
            driver.before_evaluation()

    def evaluate(self, batch: Batch) -> Sums:
        return self.drivers[batch["task"]].evaluate(batch["batch"])

    def observe(self, step: int, set_name: str, scores: Mapping[str, float]) -> None:
        self._turns.observe(set_name, scores)

    def weights(self) -> list[Weight]:
        """Each shared weight once, under the first task that has it."""
        found: dict[int, Weight] = {}
        for task, driver in self.drivers.items():
            tensors = dict(driver.task.model.named_parameters())
            for weight in driver.weights():
                key = id(tensors[weight.name])
                first = found.get(key, replace(weight, name=f"{task}.{weight.name}"))
                found[key] = replace(first, trained=first.trained or weight.trained)
        return list(found.values())

    def _folder(self, root: Path, task: str) -> Path:
        """The first by name lies at the top, so that the checkpoint loads as a model."""
        return root if task == min(self.drivers) else root / f"task-{task}"

    def snapshot(self, *, copy: bool) -> Write:
        writes = {task: driver.snapshot(copy=copy) for task, driver in self.drivers.items()}
        is_main = current_ranks().is_main

        def write(folder: Path) -> None:
            for task, write_task in writes.items():
                self._folder(folder, task).mkdir(exist_ok=True)
                write_task(self._folder(folder, task))
            if is_main:
                write_json(folder / "tasks.json", sorted(self.drivers))

        return write

    def load(self, folder: Path) -> None:
        for driver, own in self._saved(folder):
            driver.load(own)

    def load_weights(self, folder: Path) -> None:
        for driver, own in self._saved(folder):
            driver.load_weights(own)

    def _saved(self, folder: Path) -> list[tuple[TorchDriver, Path]]:
        saved = []
        if is_saved(path := folder / "tasks.json"):
            verify_file(path)
            saved = read_json(path)
        if saved != sorted(self.drivers):
            raise DataError(
                f"{folder} holds the tasks {saved}, not {sorted(self.drivers)}. "
                "Use a new run folder."
            )
        return [(driver, self._folder(folder, task)) for task, driver in self.drivers.items()]
