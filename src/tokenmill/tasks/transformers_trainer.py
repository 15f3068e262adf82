"""A loader under transformers' `Trainer`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from tokenmill.core.errors import ConfigError
from tokenmill.loader.loader import Loader
from tokenmill.objectives.huggingface import to_huggingface


class LoaderState(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Keeps the loader's state in each checkpoint's `trainer_state.json`, under this name."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    def state(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.loader.load_state_dict(state.stateful_callbacks["LoaderState"])


class LoaderTrainer(Trainer):  # type: ignore[misc]
    """transformers' `Trainer` on a `Loader`, whose position is saved with each checkpoint. The
    other arguments are `Trainer`'s. Set `max_steps`, since a loader has no length.
    """

    def __init__(self, loader: Loader, **options: Any) -> None:
        super().__init__(**options)
        if self.args.max_steps <= 0:
            raise ConfigError("a loader has no length. Set max_steps in the TrainingArguments.")
        self.loader = loader
        self.add_callback(LoaderState(loader))
        self.args.ignore_data_skip = True  # The state resumes; skipping too would lose batches.

    def get_train_dataloader(self) -> Iterator[dict[str, Any]]:
        """As a `train_dataset`, the batches would be batched and divided among ranks again."""
        return map(to_huggingface, self.loader)
