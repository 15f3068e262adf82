"""From a loss to new weights: the backward pass, fp16's loss scale, penalties, clipping and the
update.
"""

from __future__ import annotations

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokenmill.core.config import load_config, save_config
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.models.base import LayeredModel
from tokenmill.models.hf import HFModel
from tokenmill.models.storage import open_tensors
from tokenmill.parallel.layout import Layout
from tokenmill.runs.checkpoints import Write
from tokenmill.runs.checksums import is_saved, verify_file
from tokenmill.train.muon import Muon
from tokenmill.train.settings import TrainConfig, WeightGroup, matching

logger = logging.getLogger(__name__)

_FILE = "optimizer.safetensors"
_SCALE_FORMAT = "tokenmill loss scale"
_SCALE_VERSION = 1
# What each optimizer keeps for a weight.
_SLOTS = {
    "adamw": {"step", "exp_avg", "exp_avg_sq"},
    "adam": {"step", "exp_avg", "exp_avg_sq"},
    "adafactor": {"step", "row_var", "col_var", "variance"},
    "sgd": {"momentum_buffer"},
    "muon": {"momentum"},
}


class Optimizer:
    """The gradients and the optimizer's state of a model's trained weights, on this rank.

    The methods are in the order of a step. None of them waits for the device.
    """

    def __init__(
        self, model: nn.Module, config: TrainConfig, layout: Layout, precision: str
    ) -> None:
        self._config, self._layout = config, layout
        self._weights = dict(model.named_parameters())
        self.trained = trained_weights(self._weights, config)
        self.trains_all = len(self.trained) == len(self._weights)
        layout.freeze_others(model, self.trained)
        # Others are frozen by leaving them out of the backward pass, not by their flag, since
        # another task may share and train them.
        flagged = sum(weight.requires_grad for weight in self._weights.values())
        self._backward_targets = (
            list(self.trained.values()) if flagged > len(self.trained) else None
        )
        self._rules = update_rules(model, self.trained, config)
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)
        self._inner = self._build(precision)
        self._scale = LossScale(scale=config.loss_scale) if precision == "fp16" else None

    def _build(self, precision: str) -> list[torch.optim.Optimizer]:
        """One of torch's for each kind in use, with a group for each rule."""
        alike: dict[tuple[UpdateRule, object], list[nn.Parameter]] = {}
        for name, weight in self.trained.items():
            # One fused update cannot take weights that are split over different ranks.
            mesh = getattr(weight, "device_mesh", None)  # Only torch's DTensor has one.
            alike.setdefault((self._rules[name], mesh), []).append(weight)
        by_kind: dict[str, list[dict[str, Any]]] = {}
        for (rule, _), weights in alike.items():
            group = {"params": weights, "weight_decay": rule.weight_decay, "factor": rule.lr_factor}
            by_kind.setdefault(rule.optimizer, []).append(group)
        config, made = self._config, list[torch.optim.Optimizer]()
        for kind, groups in by_kind.items():
            if kind == "muon":
                dtype = torch.bfloat16 if precision == "bf16" else torch.float32
                made.append(Muon(groups, config.muon_momentum, self._layout, dtype))
            elif kind == "adafactor":
                made.append(torch.optim.Adafactor(groups))
            elif kind == "sgd":
                made.append(torch.optim.SGD(groups, momentum=config.beta1, foreach=True))
            else:
                betas = (config.beta1, config.beta2)
                made.append(torch.optim.AdamW(groups, betas=betas, eps=config.epsilon, fused=True))
            made[-1].state = self.state
        return made

    def zero_grad(self) -> None:
        for inner in self._inner:
            inner.zero_grad()

    @property
    def loss_scale(self) -> float:
        """What the caller multiplies the loss by."""
        return 1.0 if self._scale is None else self._scale.scale

    def backward(self, loss: Tensor, weight: Tensor | float) -> None:
        """Add the gradient of a micro-batch's `loss`, unless that has no `weight`."""
        hooks = []
        # A user's mean over nothing has the gradient 0/0. Asking the device for the weight would
        # be a wait, so each gradient is filtered there.
        if isinstance(weight, Tensor) and (not weight.is_cpu or weight == 0):
            empty = weight == 0

            def filtered(gradient: Tensor) -> Tensor:
                return gradient.masked_fill(empty.to(gradient.device), 0)

            hooks = [each.register_hook(filtered) for each in self.trained.values()]
        try:
            torch.autograd.backward(loss, inputs=self._backward_targets)
        finally:
            for hook in hooks:
                hook.remove()

    def unscale(self, ratio: Tensor | None) -> None:
        """Divide the gradients by the loss scale, and by `ratio`."""
        if ratio is not None:
            divisor = ratio * self.loss_scale
            for gradient in self._gradients():
                gradient.div_(divisor.to(gradient.device))
        elif self.loss_scale != 1:
            for gradient in self._gradients():
                gradient.div_(self.loss_scale)

    def add_penalties(self) -> list[Tensor]:
        """Add the gradients of the L1 and L2 penalties. Returns this rank's terms of their sum."""
        l1, l2, terms = self._config.l1, self._config.l2, []
        for whole in self.trained.values() if l1 or l2 else ():
            if _is_matrix(whole) and whole.grad is not None:
                weight, gradient = map(self._layout.own_piece, (whole, whole.grad))
                holders = self._layout.holders(whole)
                if l1:
                    terms.append(l1 / holders * weight.abs().sum())
                    gradient.add_(weight.sign(), alpha=l1)
                if l2:
                    terms.append(l2 / 2 / holders * weight.square().sum())
                    gradient.add_(weight, alpha=l2)
        return terms

    def gradient_norms(self) -> dict[int, Tensor]:
        """The norm of this rank's pieces of the gradient, by how many ranks hold the same ones."""
        pieces: dict[int, list[Tensor]] = {}
        for weight in self.trained.values():
            if (gradient := weight.grad) is not None:
                holders = self._layout.holders(gradient)
                pieces.setdefault(holders, []).append(self._layout.own_piece(gradient))
        return {holders: nn.utils.get_total_norm(some) for holders, some in pieces.items()}

    def step(self, lr: float, norm: float, factor: float = 1.0) -> None:
        """Update the weights by `factor` times the gradient, clipped. That has the `norm`."""
        if (limit := self._config.clip_norm) is not None and norm > limit:
            factor *= (limit / (torch.tensor(norm) + 1e-6)).item()  # In fp32, as torch clips.
        if factor != 1:
            gradients = self._gradients()
            for device in {gradient.device for gradient in gradients}:
                torch._foreach_mul_([x for x in gradients if x.device == device], factor)
        for inner in self._inner:
            for group in inner.param_groups:
                group["lr"] = lr * group["factor"]
            inner.step()

    def update_loss_scale(self, loss: float, norm: float) -> dict[str, float]:
        """Returns what to log of it."""
        if self._scale is None:
            return {}
        logged = {"loss_scale": self._scale.scale}
        if math.isfinite(loss):  # Otherwise no scale would have helped.
            overflow = not math.isfinite(norm)
            if overflow and self._scale.can_fall(self._config):
                logged["overflow"] = 1
            self._scale = self._scale.after(overflow, self._config)
        return logged

    def _gradients(self) -> list[Tensor]:
        whole = (weight.grad for weight in self.trained.values())
        return [self._layout.own_piece(gradient) for gradient in whole if gradient is not None]

    def snapshot(self, *, copy: bool) -> Write:
        slots = {
            f"{name}/{slot}": value
            for name, weight in self._weights.items()
            # A resume reorders the slots, and their order decides which rank writes which.
            for slot, value in sorted(self.state.get(weight, {}).items())
            if value is not None
        }
        write_slots, scale = self._layout.writing(_FILE, slots, copy=copy), self._scale

        def write(folder: Path) -> None:
            write_slots(folder)
            if scale is not None and self._layout.ranks.is_main:
                path = folder / "loss_scale.json"
                save_config(path, scale, format=_SCALE_FORMAT, version=_SCALE_VERSION)

        return write

    def load(self, folder: Path) -> None:
        """Restore the state. The settings stay the config's."""
        is_dynamic = self._scale is not None and self._config.loss_scale_window is not None
        if is_dynamic and is_saved(path := folder / "loss_scale.json"):
            verify_file(path)
            self._scale = load_config(path, LossScale, format=_SCALE_FORMAT, version=_SCALE_VERSION)
        path = folder / _FILE
        saved = open_tensors(path, verify=self._layout.ranks.is_main)
        self.state.clear()
        kinds = {name: rule.optimizer for name, rule in self._rules.items()}
        slots = (key.rpartition("/")[::2] for key in saved)
        changed = {n: kinds[n] for n, slot in slots if n in kinds and slot not in _SLOTS[kinds[n]]}
        for kind in sorted(set(changed.values())):
            logger.warning("%s is another optimizer's, so %s starts afresh.", path, kind)
        for key, value in saved.items():
            name, _, slot = key.rpartition("/")
            if name not in self._weights:
                raise DataError(f"{path} belongs to another model: it has {name}. Restore it.")
            if (weight := self.trained.get(name)) is None or name in changed:
                continue
            if slot != "step" and value.shape == weight.shape:
                # With the weight's strides, which fused AdamW takes for granted.
                self.state[weight][slot] = self._layout.fill(torch.empty_like(weight), value)
            else:
                on_cpu = slot == "step" and kinds[name] == "adafactor"
                self.state[weight][slot] = value.whole().to(
                    "cpu" if on_cpu else weight.device, copy=True
                )


def trained_weights(
    weights: Mapping[str, nn.Parameter], config: TrainConfig
) -> dict[str, nn.Parameter]:
    for key, pattern in (("train_only", config.train_only), ("freeze", config.freeze)):
        if pattern is not None and not any(re.search(pattern, name) for name in weights):
            shapes = dict.fromkeys(re.sub(r"\.\d+\.", ".0.", name) for name in weights)
            raise ConfigError(
                f"train.{key} is {pattern!r}, which finds no weight. Their names are like: "
                f"{', '.join(shapes)}."
            )
    trained = {
        name: weight
        for name, weight in weights.items()
        if weight.requires_grad
        and re.search(config.train_only or "", name)
        and not (config.freeze is not None and re.search(config.freeze, name))
    }
    if not trained:
        raise ConfigError("no weight is left to train. Change train.freeze or train.train_only.")
    return trained


class UpdateRule(NamedTuple):
    optimizer: str
    lr_factor: float  # Of the schedule's rate.
    weight_decay: float


def update_rules(
    model: nn.Module, trained: Mapping[str, Tensor], config: TrainConfig
) -> dict[str, UpdateRule]:
    names, owners = [name for name, _ in model.named_parameters()], dict[str, str]()
    for title, group in config.groups.items():
        for name in matching(f"train.groups.{title}.pattern", group.pattern, names):
            if (other := owners.setdefault(name, title)) != title:
                raise ConfigError(
                    f"{name} is in train.groups.{other} and in train.groups.{title}. Narrow the "
                    "pattern of one."
                )
    inner, rules = _inner_matrices(model), {}
    for name, weight in trained.items():
        group = config.groups[owners[name]] if name in owners else WeightGroup(pattern="")
        kind = group.optimizer or config.optimizer
        # A group that names Muon gets it for every matrix.
        if kind == "muon" and not (_is_matrix(weight) if group.optimizer else name in inner):
            kind = "adamw"
        decay = config.weight_decay if group.weight_decay is None else group.weight_decay
        decays = _is_matrix(weight) and kind in ("adamw", "adafactor", "muon")
        factor = 1.0 if group.lr is None else group.lr and group.lr / config.lr
        rules[name] = UpdateRule(kind, factor, decay if decays else 0.0)
    return rules


def _inner_matrices(model: nn.Module) -> list[str]:
    """Those of the blocks. In a model without blocks, all but the embeddings and the last."""
    matrices = {name: x for name, x in model.named_parameters() if _is_matrix(x)}
    if isinstance(model, LayeredModel):
        return [name for name in matrices if name.startswith(("blocks.", "lstm."))]
    tables = {id(x.weight) for x in model.modules() if isinstance(x, nn.Embedding)}
    if isinstance(model, HFModel):
        tables.add(id(getattr(model.inner.get_output_embeddings(), "weight", None)))
    else:
        tables.add(id(getattr(model, "output_weight", [None, *matrices.values()][-1])))
    return [name for name, matrix in matrices.items() if id(matrix) not in tables]


def _is_matrix(weight: Tensor) -> bool:
    return weight.ndim >= 2


@dataclass(frozen=True, kw_only=True)
class LossScale:
    """The factor that keeps fp16's small gradients from rounding to 0."""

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
