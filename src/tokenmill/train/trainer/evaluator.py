"""Scores of a model on one or more loaders."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.train.loop import Sums, weighted_means
from tokenmill.train.trainer.drivers import open_driver
from tokenmill.train.trainer.drivers.base import Framework
from tokenmill.train.trainer.epochs import batch_rows, check_loader, reporting_rows
from tokenmill.train.trainer.matching import (
    Matched,
    ModelCall,
    Renaming,
    adapted,
    loss_weight,
    numbered,
)


class Evaluator:
    """Runs `{name: metric}` over a loader or `{name: loader}`. Without metrics: the mean loss."""

    def __init__(
        self,
        model: Any,
        dataloaders: Any,
        metrics: Mapping[str, Any] | None = None,
        driver: str | Framework = "auto",
        device: Any = None,
        *,
        evaluate_fn: str | None = None,
        input_mapping: Renaming = None,
        output_mapping: Renaming = None,
        model_wo_auto_param_call: bool = False,
        fp16: bool = False,
    ) -> None:
        self.model = model
        self.driver = open_driver(driver, model, (), device, fp16)
        several = isinstance(dataloaders, Mapping)
        self._loaders = dict(dataloaders) if several else {None: dataloaders}
        for name, loader in self._loaders.items():
            check_loader(loader, _title(name))
        if metrics is not None and not isinstance(metrics, Mapping):
            raise ConfigError("metrics need names. Give a dict, such as {'acc': tm.Accuracy()}.")
        self.metrics = dict(metrics or {})
        for name, metric in self.metrics.items():
            methods = ("update", "get_metric", "reset")
            if isinstance(metric, type) or not all(hasattr(metric, method) for method in methods):
                raise ConfigError(
                    f"Metric {name!r} is {metric!r}. Give an object with {', '.join(methods)}."
                )
        self._updates = [
            Matched(metric.update, f"{type(metric).__name__}.update")
            for metric in self.metrics.values()
        ]
        usual = ("evaluate_step",) if self.metrics else ("train_step", "evaluate_step")
        self._call = ModelCall(
            model, evaluate_fn, usual, output_mapping, not model_wo_auto_param_call
        )
        self._input_mapping = input_mapping

    def run(self, num_eval_batch_per_dl: int = -1) -> dict[str, Any]:
        """Scores by `value#metric#loader`, from that many batches of each loader (-1: all)."""
        limit = None if num_eval_batch_per_dl == -1 else num_eval_batch_per_dl
        if limit is not None:
            require_whole(1, num_eval_batch_per_dl=limit)
        results = {}
        with self.driver.evaluating():
            for name, loader in self._loaders.items():
                for key, value in self._scores(loader, _title(name), limit):
                    results[key if name is None else f"{key}#{name}"] = value
        return results

    def _scores(self, loader: Any, title: str, limit: int | None) -> Iterator[tuple[str, Any]]:
        for metric in self.metrics.values():
            metric.reset()
        if hasattr(loader, "for_evaluation"):  # Each sample once, and the loader keeps its place.
            loader = loader.for_evaluation()
        losses = []
        for number, batch in enumerate(islice(loader, limit), 1):
            with reporting_rows(f"batch {number} of {title}", batch_rows(loader)):
                losses.append(self._evaluate(batch))
        if not losses:
            raise DataError(f"No batch came from {title}. Check its data set and drop_last.")
        if not self.metrics:
            yield "loss", weighted_means(losses)["loss"]
        for name, metric in self.metrics.items():
            values = metric.get_metric()
            if not isinstance(values, Mapping):
                raise ConfigError(f"get_metric of {name!r} returned {values!r}. Return a dict.")
            for key, value in values.items():
                yield f"{key}#{name}", value.tolist() if hasattr(value, "tolist") else value
            metric.reset()

    def _evaluate(self, batch: Any) -> Sums:
        batch = self.driver.move(adapted(batch, self._input_mapping))
        with self.driver.autocast():
            output = self._call(batch, needs_loss=not self.metrics)
        for update in self._updates:
            update(output, numbered(batch))
        if self.metrics or not (weight := loss_weight(batch, output)):
            return {"loss": (0.0, 0.0)}
        return {"loss": (output["loss"].item() * weight, weight)}


def _title(name: str | None) -> str:
    return "the evaluation loader" if name is None else f"the loader {name!r}"
