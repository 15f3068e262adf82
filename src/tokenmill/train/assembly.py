"""From a task to its driver, with what the experiment's config asks for around it."""

from __future__ import annotations

from tokenmill.train.experiment import Experiment
from tokenmill.train.tasks import Task
from tokenmill.train.theta import WithTheta
from tokenmill.train.torch_driver import TorchDriver
from tokenmill.train.wrapped_task import WithChecks


class TaskDriver(TorchDriver):
    """Keeps the task as it was given, for an experiment that shares its modules with others."""

    def __init__(self, task: Task, experiment: Experiment) -> None:
        self.bare_task = task
        task = WithChecks(task, experiment.checks)
        task = WithTheta(task, experiment.theta, experiment.placement, experiment.seed)
        super().__init__(task, experiment.train, experiment.seed)


def make_driver(task: Task, experiment: Experiment) -> TorchDriver:
    """The driver that trains `task` as `experiment`, a resolved config, says."""
    return TaskDriver(task, experiment)
