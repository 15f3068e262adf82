"""Scores of a model on one or more loaders."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from tokenmill.core.errors import ConfigError, DataError, did_you_mean, require_whole
from tokenmill.tables.progress import Bar, Style
from tokenmill.train.loop import Sums, weighted_means
from tokenmill.trainer.drivers import open_driver
from tokenmill.trainer.drivers.base import Framework
from tokenmill.trainer.epochs import (
    batch_rows,
    check_loader,
    length,
    reporting_rows,
    shares_itself_out,
)
from tokenmill.trainer.matching import (
    Matched,
    ModelCall,
    Renaming,
    adapted,
    loss_weight,
    numbered,
)
from tokenmill.trainer.metrics import Metric, scores_of, summed

Show = Callable[[str, int, int | None], None]  # As `Bar.show`.

Results = Mapping[str, Any]
Monitor = str | Callable[[Results], float] | None


def monitored(monitor: str | Callable[[Results], float], results: Results) -> float:
    if callable(monitor):
        return float(monitor(results))
    if monitor not in results:
        raise ConfigError(
            f"monitor is {monitor!r}, which evaluation does not report. "
            + did_you_mean(monitor, results)
        )
    return float(results[monitor])


class Evaluator:
    """Scores a model on a loader or `{name: loader}`, by `{name: metric}` or else by its loss."""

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
        progress_bar: Style = "auto",
    ) -> None:
        self.model = model
        self.driver = open_driver(driver, model, (), device, fp16)
        self._bar = Bar(None if self.driver.ranks.rank else progress_bar)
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
        with self._bar:
            return self._results(num_eval_batch_per_dl, self._bar.show)

    def _results(self, num_eval_batch_per_dl: int, show: Show) -> dict[str, Any]:
        limit = None if num_eval_batch_per_dl == -1 else num_eval_batch_per_dl
        if limit is not None:
            require_whole(1, num_eval_batch_per_dl=limit)
        results = {}
        self.driver.share_buffers()
        with self.driver.evaluating():
            for name, loader in self._loaders.items():
                for key, value in self._scores(loader, _title(name), limit, show):
                    results[key if name is None else f"{key}#{name}"] = value
        return results

    def _scores(
        self, loader: Any, title: str, limit: int | None, show: Show
    ) -> Iterator[tuple[str, Any]]:
        for metric in self.metrics.values():
            metric.reset()
        loader, shared = self._reading(loader, title)
        losses = []
        total = min(filter(None, (length(loader), limit)), default=None)
        for number, batch in enumerate(islice(loader, limit), 1):
            with reporting_rows(f"batch {number} of {title}", batch_rows(loader)):
                losses.append(self._evaluate(batch))
            show(f"Scoring {title}", number, total)
        if shared:
            own = losses, [metric.counts for metric in self.metrics.values()]
            parts, counts = zip(*self.driver.ranks.gather(own), strict=True)
            losses = [loss for part in parts for loss in part]
            for metric, tallies in zip(
                self.metrics.values(), zip(*counts, strict=True), strict=True
            ):
                metric.counts = summed(tallies)
        if not losses:
            raise DataError(f"No batch came from {title}. Check its data set and drop_last.")
        if not self.metrics:
            yield "loss", weighted_means(losses)["loss"]
        for name, metric in self.metrics.items():
            values = scores_of(metric)
            if not isinstance(values, Mapping):
                raise ConfigError(f"get_metric of {name!r} returned {values!r}. Return a dict.")
            for key, value in values.items():
                yield f"{key}#{name}", value.tolist() if hasattr(value, "tolist") else value
            metric.reset()

    def _reading(self, loader: Any, title: str) -> tuple[Any, bool]:
        """What to read so that each sample counts once, and whether ranks share it out."""
        several = self.driver.ranks.size > 1
        if not hasattr(loader, "for_evaluation"):
            if several and shares_itself_out(loader):
                raise ConfigError(
                    f"The sampler of {title} repeats samples to even out the ranks. "
                    "Give a tm.DataLoader, or a loader of the whole set."
                )
            return loader, False
        loader = loader.for_evaluation()  # A twin, so the loader keeps its place.
        if several and not all(map(_can_merge, self.metrics.values())):
            loader.rank, loader.world_size = 0, 1
            return loader, False
        return loader, several

    def _evaluate(self, batch: Any) -> Sums:
        batch = self.driver.move(adapted(batch, self._input_mapping))
        with self.driver.autocast():
            output = self._call(batch, needs_loss=not self.metrics)
        for update in self._updates:
            update(output, numbered(batch))
        if self.metrics or not (weight := loss_weight(batch, output)):
            return {"loss": (0.0, 0.0)}
        return {"loss": (output["loss"].item() * weight, weight)}


def _can_merge(metric: Any) -> bool:
    """Whether ranks may add up its `counts`. One that resets anything else has further state."""
    only_counts = isinstance(metric, Metric) and type(metric).reset is Metric.reset
    return only_counts and metric.aggregate_when_get_metric is not False


def _title(name: str | None) -> str:
    return "the evaluation loader" if name is None else f"the loader {name!r}"
