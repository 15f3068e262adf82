"""From a task to its driver, with what the experiment's config asks for around it."""

from __future__ import annotations

from pathlib import Path

from torch import nn

from tokenmill.core.errors import ConfigError
from tokenmill.models.base import Model, ModelConfig
from tokenmill.models.devices import CPU, keyed_randomness
from tokenmill.models.storage import load_weights
from tokenmill.parallel.ranks import current_ranks
from tokenmill.runs.folder import RunFolder
from tokenmill.train.driver import TorchDriver
from tokenmill.train.experiment import Experiment
from tokenmill.train.task_module import TaskModule
from tokenmill.train.theta import WithTheta
from tokenmill.train.wrapped_task import WithChecks


class TaskDriver(TorchDriver):
    """Keeps the task as it was given, for an experiment that shares its modules with others."""

    def __init__(self, task: TaskModule, experiment: Experiment) -> None:
        self.bare_task = task
        config, placement = experiment.train, experiment.placement
        substitutes = experiment.theta.noise_scale or placement.devices or placement.by_name
        if config.activation_checkpointing and substitutes:
            raise ConfigError(
                "train.activation_checkpointing would recompute layers with other weights than "
                "theta.noise_scale or placement gave them. Unset one or the other."
            )
        super().__init__(self._wrapped(task, experiment), config, experiment.seed)

    def _wrapped(self, task: TaskModule, experiment: Experiment) -> TaskModule:
        # Theta comes first: a functional call cannot restore a model that it reaches by two names.
        task = WithTheta(task, experiment.theta, experiment.placement, experiment.seed)
        return WithChecks(task, experiment.checks)


def initial_model(config: ModelConfig, seed: int) -> Model:
    """The model that a run starts with: drawn from `seed`, or with the weights of `init_from`."""
    with keyed_randomness(CPU, seed, "weights"):
        model = config.build()
    if not isinstance(model, nn.Module) or vars(model).setdefault("config", config) != config:
        raise ConfigError(
            f"{type(config).__name__}.build must return a torch module with no other `config`. "
            "Put one that has its own inside a torch.nn.ModuleDict."
        )
    if config.init_from:
        saved = Path(config.init_from)
        is_model = (saved / "model.json").exists()
        load_weights(model, saved if is_model else RunFolder(saved).newest_checkpoint())
    return model


def make_driver(task: TaskModule, experiment: Experiment) -> TaskDriver:
    """The driver that trains `task` as `experiment`, a resolved config, says."""
    if (ranks := current_ranks()).size == 1:
        return TaskDriver(task, experiment)
    from tokenmill.train.parallel_driver import ParallelDriver

    return ParallelDriver(task, experiment, ranks)
