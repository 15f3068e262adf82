"""The factor that keeps fp16's small gradients from rounding to 0."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tokenmill.train.settings import TrainConfig


@dataclass(frozen=True, kw_only=True)
class LossScale:
    scale: float
    clean_steps: int = 0  # Since the last overflow or doubling.
    overflows: int = 0  # Since the last doubling.

    def can_fall(self, config: TrainConfig) -> bool:
        return config.loss_scale_window is not None and self.scale > config.min_loss_scale

    def after(self, overflow: bool, config: TrainConfig) -> LossScale:
        """The scale of the next step."""
        if config.loss_scale_window is None:
            return self
        if overflow:
            halve = self.overflows + 1 >= config.loss_scale_hysteresis and self.can_fall(config)
            scale = max(self.scale / 2, config.min_loss_scale) if halve else self.scale
            return LossScale(scale=scale, overflows=self.overflows + 1)
        if self.clean_steps + 1 >= config.loss_scale_window:
            return LossScale(scale=self.scale * 2)
        return replace(self, clean_steps=self.clean_steps + 1)
