"""From a task to its driver, with what the experiment's config asks for around it."""

from __future__ import annotations

from dataclasses import replace

from tokenmill.core.errors import ConfigError
from tokenmill.parallel.ranks import current_ranks
from tokenmill.train.experiment import Experiment
from tokenmill.train.tasks import Task
from tokenmill.train.theta import WithTheta
from tokenmill.train.torch_driver import TorchDriver
from tokenmill.train.wrapped_task import WithChecks


class TaskDriver(TorchDriver):
    """Keeps the task as it was given, for an experiment that shares its modules with others."""

    def __init__(self, task: Task, experiment: Experiment) -> None:
        self.bare_task = task
        config, placement = experiment.train, experiment.placement
        substitutes = experiment.theta.noise_scale or placement.devices or placement.by_name
        if config.activation_checkpointing and substitutes:
            raise ConfigError(
                "train.activation_checkpointing would recompute layers with other weights than "
                "theta.noise_scale or placement gave them. Unset one or the other."
            )
        if config.compile:  # Inside the wrappers, which read the step and would compile at each.
            task.compile()
        wrapped = self._wrapped(task, experiment)
        super().__init__(wrapped, replace(config, compile=False), experiment.seed)

    def _wrapped(self, task: Task, experiment: Experiment) -> Task:
        # Theta comes first: a functional call cannot restore a model that it reaches by two names.
        task = WithTheta(task, experiment.theta, experiment.placement, experiment.seed)
        return WithChecks(task, experiment.checks)


def make_driver(task: Task, experiment: Experiment) -> TaskDriver:
    """The driver that trains `task` as `experiment`, a resolved config, says."""
    if (ranks := current_ranks()).size == 1:
        return TaskDriver(task, experiment)
    from tokenmill.train.parallel_driver import ParallelDriver

    return ParallelDriver(task, experiment, ranks)
