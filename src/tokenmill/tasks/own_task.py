"""An experiment of the user's own: a model, its batches and its metrics."""

from __future__ import annotations

import inspect
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenmill.core.config import from_data, to_data
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.keys import derive_key
from tokenmill.core.nested import NestedMap
from tokenmill.core.ranks import current_ranks
from tokenmill.loader.loader import Loader
from tokenmill.models.base import Model, ModelConfig
from tokenmill.runs.data_history import BatchSpec
from tokenmill.tasks.initial_model import initial_model
from tokenmill.train.driver import TorchDriver
from tokenmill.train.experiment import Batches, Experiment, Job
from tokenmill.train.loop import Batch
from tokenmill.train.settings import TrainConfig
from tokenmill.train.task_module import Metrics, TaskModule

_log = logging.getLogger(__name__)
Means = Mapping[str, Tensor | tuple[Tensor, Tensor | float]]

_RESERVED = (
    *("step", "set", "lr", "grad_norm", "skipped", "overflow", "loss_scale", "penalty"),
    *("data_wait", "rows_per_second", "no_targets"),
)


@dataclass(frozen=True, kw_only=True)
class Task(Experiment):
    """An experiment with your own model, batches and loss. Derive from it, and define `batches`
    and `metrics`. Each field that you add is a key for `--set`.
    """

    model: ModelConfig
    train: TrainConfig = field(default_factory=partial(TrainConfig, steps=1000))

    @abstractmethod
    def batches(self) -> Batches:
        """An endless loader with `state_dict` and `load_state_dict`, such as a `Loader` with
        `world_size=1`. A batch is a dict of arrays, perhaps nested, with the rows of all ranks.
        """

    def validation_sets(self) -> Mapping[str, Callable[[], Iterable[Batch]]]:
        """For each name, such as "valid", a function that gives the same batches at every call."""
        return {}

    def test_sets(self) -> Mapping[str, Callable[[], Iterable[Batch]]]:
        """Like `validation_sets`, but scored only at the end."""
        return {}

    @abstractmethod
    def metrics(self, model: Any, batch: NestedMap) -> Means:
        """Each metric of `batch`, "loss" among them: a mean over its rows, or a pair of a mean and
        its weight, such as the number of tokens. The batch's tensors are on the model's device.
        """

    def prepare(self) -> Job:
        return self._job(self.batches(), self.validation_sets(), self.test_sets())

    def _job(
        self,
        batches: Batches,
        valid: Mapping[str, Callable[[], Iterable[Batch]]],
        test: Mapping[str, Callable[[], Iterable[Batch]]],
    ) -> Job:
        name = type(self).__name__
        try:
            from_data(type(self), to_data(self))
        except ConfigError as error:
            raise ConfigError(
                f"the config of {name} could not be loaded back from its run: {error} Annotate "
                "each field as bool, int, float, str or a dataclass, or as a list[...] or "
                "dict[str, ...] of those."
            ) from None
        if not all(hasattr(batches, each) for each in ("state_dict", "load_state_dict")):
            raise ConfigError(
                f"{name}.batches returns a {type(batches).__name__}, whose position cannot be "
                "saved. Return a loader with state_dict and load_state_dict."
            )
        for key, each in {**valid, **test}.items():
            if not callable(each):
                raise ConfigError(f"the set {key} of {name} is no function. Give one of batches.")
        model = initial_model(self.model, self.seed)
        if self.train.activation_checkpointing and not isinstance(model, Model):
            _log.warning(
                "train.activation_checkpointing has no effect on the model of %s. Call "
                "torch.utils.checkpoint in its forward.",
                name,
            )
        driver = TorchDriver(_Measured(model, self), self)
        return Job(
            config=self,
            driver=driver,
            batches=_Flat(batches, name),
            batch_spec=BatchSpec.of(batches) if type(batches) is Loader else None,
            eval_sets={key: partial(_flat_set, key, each) for key, each in valid.items()},
            test_sets={key: partial(_flat_set, key, each) for key, each in test.items()},
            fingerprints={},
            summary=f"{sum(weight.numel() for weight in model.parameters()):,} parameters "
            f"({driver.description})",
        )


class _Measured(TaskModule):
    """Turns the user's means into the sums that the driver adds up."""

    guesses_weight = True

    def __init__(self, model: Model, task: Task) -> None:
        super().__init__()
        self.model = model
        self._task = task
        self._metrics = task.metrics

    def compile_step(self) -> None:
        self._metrics = torch.compile(self._task.metrics)

    def loss_weight(self, batch: Batch) -> float:
        return len(next(iter(batch.values())))

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"rows": self.loss_weight(batch)}

    def forward(self, batch: Batch) -> Metrics:
        rows, where = self.loss_weight(batch), f"{type(self._task).__name__}.metrics"
        metrics = self._metrics(self.model, _nested(batch))
        if not isinstance(metrics, Mapping) or "loss" not in metrics:
            raise ConfigError(f'{where} returns no "loss". Return a dict with that key.')
        sums: Metrics = {}
        for name, metric in metrics.items():
            if name in _RESERVED:
                raise ConfigError(f"{where} returns {name!r}, which the log uses. Rename it.")
            try:
                mean, weight = metric if isinstance(metric, tuple) else (metric, rows)
                mean, weight = torch.as_tensor(mean).float(), torch.as_tensor(weight).detach()
            except (TypeError, ValueError, RuntimeError):
                raise ConfigError(
                    f"{where} gives {name!r} as {metric!r:.80}. Return a number, or a pair of a "
                    "mean and its weight."
                ) from None
            if mean.ndim or weight.ndim:
                raise ConfigError(
                    f"{where} gives {name!r} the shape {list(mean.shape or weight.shape)}. "
                    "Return one number, its mean, and at most one weight."
                )
            sums[name] = mean * weight, weight
        loss, weight = sums["loss"]
        if self.training and not loss.requires_grad:
            if weight:
                raise ConfigError(
                    f"the loss of {where} has no gradient. Return the tensor that the model's "
                    "output led to, without item() or detach()."
                )
            loss.requires_grad_()
        return sums


class _Flat:
    """The user's loader, with its batches as the driver takes them."""

    def __init__(self, batches: Batches, owner: str) -> None:
        self._batches, self._owner = batches, owner

    def __iter__(self) -> Iterator[Batch]:
        for number, batch in enumerate(map(_flat, self._batches)):
            if number == 0 and (ranks := current_ranks()).size > 1:
                content = derive_key(repr([tensor.tolist() for tensor in batch.values()]))
                if len(set(ranks.gather(content))) > 1:
                    raise ConfigError(
                        f"{self._owner}.batches gives each rank other rows, but each takes its "
                        "own from the whole batch. Give the loader world_size=1."
                    )
            yield batch
        raise DataError(f"{self._owner}.batches has ended. Return a loader that repeats for ever.")

    def state_dict(self) -> dict[str, Any]:
        return self._batches.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, allow_change: bool = False) -> None:
        load = self._batches.load_state_dict
        if allow_change and "allow_change" in inspect.signature(load).parameters:
            load(state, allow_change=True)
        else:
            load(state)


def _flat_set(name: str, batches: Callable[[], Iterable[Batch]]) -> Iterator[Batch]:
    batch = None
    for batch in batches():
        yield _flat(batch)
    if batch is None:
        raise DataError(f"the set {name} has no batch. Give it examples that are not dropped.")


def _flat(batch: Batch) -> dict[Any, Tensor]:
    """Each tensor under its path, so that a micro-batch is a slice of every value."""
    if not isinstance(batch, Mapping):
        raise DataError(f"a batch is a {type(batch).__name__}. Give a dict of arrays.")
    flat = dict(_tensors(batch, ()))
    rows = {".".join(map(str, path)): len(x) if x.ndim else 0 for path, x in flat.items()}
    if len(set(rows.values())) != 1 or 0 in rows.values():
        raise DataError(f"a batch's fields have the rows {rows}. Give all one number above 0.")
    return flat


def _tensors(branch: Batch, parent: tuple[str, ...]) -> Iterator[tuple[Any, Tensor]]:
    for key, value in branch.items():
        path = (*parent, key)
        if isinstance(value, Mapping):
            yield from _tensors(value, path)
        elif isinstance(value, Tensor):
            yield path, value
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            yield path, torch.tensor(value)
        else:
            raise DataError(
                f"the field {'.'.join(map(str, path))} of a batch is no array of numbers. "
                "Turn it into one, or leave it out."
            )


def _nested(flat: Batch) -> NestedMap:
    batch = NestedMap()
    for path, tensor in flat.items():
        holder = batch
        for key in path[:-1]:
            holder = holder.setdefault(key, NestedMap())
        holder[path[-1]] = tensor
    return batch
