"""Theta, in Lingvo's sense: the weights as a forward pass sees them. The stored ones stay clean."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from tokenmill.models.devices import find_device, keyed_randomness
from tokenmill.models.pieces import StoredTensor
from tokenmill.parallel.layout import Layout
from tokenmill.train.settings import PlacementConfig, ThetaConfig, matching


def place_weights(model: nn.Module, config: PlacementConfig, device: torch.device) -> None:
    """Move `model` to `device`. A weight that has its own goes there, without passing through."""
    weights = dict(model.named_parameters())
    homes = config.assign({name: weight.nbytes for name, weight in weights.items()})
    by_id = {id(weights[name]): find_device(home, "placement") for name, home in homes.items()}
    model._apply(lambda tensor: tensor.to(by_id.get(id(tensor), device)))


class Theta:
    """Substitutes for a model's weights: noisy, averaged, or fetched from another device."""

    def __init__(
        self, model: nn.Module, config: ThetaConfig, device: torch.device, seed: int, layout: Layout
    ) -> None:
        self._layout = layout
        self._config, self._device, self._seed = config, device, seed
        self._weights = dict(model.named_parameters())
        self.averages: dict[str, Tensor] = {}  # Empty without `ema_decay`, and before a step.
        self._noisy = [name for name, weight in self._weights.items() if weight.ndim >= 2]
        if (pattern := config.noise_pattern) is not None:
            self._noisy = matching("theta.noise_pattern", pattern, list(self._weights))

    @cached_property
    def _elsewhere(self) -> dict[str, Tensor]:
        """Found at the first pass, since another task may yet move a weight that it shares."""
        return {name: x for name, x in self._weights.items() if x.device != self._device}

    def substitutes(self, step: int | None) -> dict[str, Tensor]:
        """Those of `step`, or of an evaluation, by name. By default there are none."""
        found = dict(self._elsewhere)
        if step is None:
            found |= {} if self._layout.splits_weights else self.averages
        elif self._config.noise_scale and step >= self._config.noise_start_step:
            found |= {name: self._weights[name] + self._noise(name, step) for name in self._noisy}
        return {name: weight.to(self._device) for name, weight in found.items()}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Split weights take no substitutes, so they trade places with their averages."""
        self._trade_places()
        try:
            yield
        finally:
            self._trade_places()

    def _trade_places(self) -> None:
        for name, average in self.averages.items() if self._layout.splits_weights else ():
            first, second = map(self._layout.own_piece, (self._weights[name], average))
            held = first.clone()
            first.copy_(second)
            second.copy_(held)

    def _noise(self, name: str, step: int) -> Tensor:
        weight, config = self._weights[name].detach(), self._config
        noise = torch.empty_like(weight)
        with keyed_randomness(weight.device, self._seed, "weight noise", step, name):
            if config.noise_distribution == "gaussian":
                noise.normal_()
            else:
                noise.uniform_(-0.5, 0.5)
        if config.noise_relative_to == "rms":
            noise *= weight.square().mean().sqrt()
        elif config.noise_relative_to == "max":
            noise *= weight.abs().max()
        return noise * config.noise_scale

    def start_averages(self) -> None:
        """Not at construction, since a run may load other weights before its first step."""
        if self._config.ema_decay and not self.averages:
            self.averages = {name: x.detach().clone() for name, x in self._weights.items()}

    def update_averages(self, step: int) -> None:
        # Lower at first, as in Lingvo, or the initial weights would linger for thousands of steps.
        decay = min(self._config.ema_decay, (1 + step) / (10 + step))
        for name, average in self.averages.items():
            own, weight = map(self._layout.own_piece, (average, self._weights[name]))
            own.lerp_(weight, 1 - decay)

    def load_averages(self, saved: dict[str, StoredTensor]) -> None:
        self.averages = {
            name: self._layout.fill(torch.empty_like(weight.detach()), saved[name])
            for name, weight in self._weights.items()
            if self._config.ema_decay and name in saved
        }
