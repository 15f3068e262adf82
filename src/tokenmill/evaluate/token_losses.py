"""The loss of each token of a batch, under one of a run's checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tokenmill.core.errors import ConfigError
from tokenmill.evaluate.trees import at_targets
from tokenmill.models.base import LanguageModel
from tokenmill.models.devices import find_device
from tokenmill.models.hf import HFModel
from tokenmill.models.storage import read_model
from tokenmill.tasks.token_prediction import PredictTokens
from tokenmill.tasks.transformers_models import PredictWithTransformers

_TOKENS_AT_ONCE = 4096


@torch.no_grad()
def token_losses(
    checkpoint: Path, batch: Mapping[str, Any], device: str, check: Callable[[], None]
) -> Any:
    """In the shape of `loss_mask`, and 0 where that is. A model with memory starts without any."""
    where, model = find_device(device, "device"), read_model(checkpoint)
    if not isinstance(model, LanguageModel):
        raise ConfigError(
            "only your own task knows how its model gives a loss. Look at the text alone."
        )
    kind = PredictWithTransformers if isinstance(model, HFModel) else PredictTokens
    task = kind(model.to(where), str(checkpoint)).eval()  # type: ignore[arg-type]
    weight = None if model.gives_logits else model.output_weight
    losses = np.zeros(batch["loss_mask"].shape, np.float32)
    size = max(_TOKENS_AT_ONCE // batch["input_ids"].shape[1], 1)
    for start in range(0, len(losses), size):
        check()
        rows = slice(start, start + size)
        own = {key: torch.as_tensor(x[rows]) for key, x in batch.items() if key != "reset"}
        if not (counted := own["loss_mask"] != 0).any():
            continue
        task.check(own)
        states = task.hidden_states(task.to_device(own, range(len(counted)), where))
        chosen, targets = states[counted.to(where)], own["targets"][counted].to(where)
        numbers = torch.arange(len(targets), device=where)
        losses[rows][counted.numpy()] = -at_targets(chosen, weight, numbers, targets)[0].cpu()
    return losses
