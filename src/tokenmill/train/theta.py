"""Theta: the weights as a forward pass sees them. The stored weights stay clean."""

from __future__ import annotations

import torch
from torch import Tensor

from tokenmill.core.nested import NestedMap
from tokenmill.models.devices import CPU, find_device, keyed_randomness
from tokenmill.train.loop import Batch
from tokenmill.train.task_module import Metrics, TaskModule
from tokenmill.train.theta_settings import PlacementConfig, ThetaConfig, matching
from tokenmill.train.wrapped_task import WrappedTask

_EMA = "ema/"


class WithTheta(WrappedTask):
    """Calls a task with substitutes for its weights: noisy, averaged, or fetched from a device."""

    def __init__(
        self, task: TaskModule, config: ThetaConfig, placement: PlacementConfig, seed: int
    ) -> None:
        super().__init__(task)
        self._config = config
        self._seed = seed
        self._weights = dict(task.model.named_parameters())
        self._averages: dict[str, Tensor] = {}
        self._noisy = {name for name, weight in self._weights.items() if weight.ndim >= 2}
        if (pattern := config.noise_pattern) is not None:
            self._noisy = set(matching("theta.noise_pattern", pattern, list(self._weights)))
        sizes = {name: weight.nbytes for name, weight in self._weights.items()}
        homes = placement.assign(sizes).items()
        self._homes = {name: find_device(home, "placement") for name, home in homes}
        self._device = CPU

    def place(self, device: torch.device) -> None:
        """Compute on `device`. Placed weights go to their own, without passing through it."""
        self._device = device
        homes = {id(self._weights[name]): home for name, home in self._homes.items()}
        self._apply(lambda tensor: tensor.to(homes.get(id(tensor), device)))

    def theta(self) -> NestedMap:
        """The weights for the current step, or for evaluation."""
        theta = NestedMap(self._weights)
        if self.step is None:
            theta |= self._averages
        elif self._config.noise_scale and self.step >= self._config.noise_start_step:
            theta |= {name: theta[name] + self._noise(name) for name in self._noisy}
        return theta.transform(lambda weight: weight.to(self._device))

    def _noise(self, name: str) -> Tensor:
        weight, config = self._weights[name].detach(), self._config
        noise = torch.empty_like(weight)
        with keyed_randomness(weight.device, self._seed, "weight noise", self.step, name):
            if config.noise_distribution == "gaussian":
                noise.normal_()
            else:
                noise.uniform_(-0.5, 0.5)
        if config.noise_relative_to == "rms":
            noise *= weight.square().mean().sqrt()
        elif config.noise_relative_to == "max":
            noise *= weight.abs().max()
        return noise * config.noise_scale

    def forward(self, batch: Batch) -> Metrics:
        changed = {f"model.{k}": v for k, v in self.theta().items() if v is not self._weights[k]}
        if not changed:
            return self.task(batch)
        return torch.func.functional_call(self.task, changed, (batch,))

    def before_rows(self, step: int | None, rows: range) -> None:
        super().before_rows(step, rows)
        # Not at construction: a run may load other weights before its first step.
        if step is not None and self._config.ema_decay and not self._averages:
            self._averages = {name: w.detach().clone() for name, w in self._weights.items()}

    @torch.no_grad()
    def after_update(self, step: int) -> None:
        super().after_update(step)
        # Lower at first, as in Lingvo, or the initial weights would linger for thousands of steps.
        decay = min(self._config.ema_decay, (1 + step) / (10 + step))
        for name, average in self._averages.items():
            average.lerp_(self._weights[name], 1 - decay)

    def carried(self) -> dict[str, Tensor]:
        return super().carried() | {_EMA + name: value for name, value in self._averages.items()}

    def restore(self, carried: dict[str, Tensor]) -> None:
        self._averages = {
            name: carried[_EMA + name].to(weight.device, copy=True)
            for name, weight in self._weights.items()
            if self._config.ema_decay and _EMA + name in carried
        }
        if rest := {name: value for name, value in carried.items() if not name.startswith(_EMA)}:
            super().restore(rest)
