"""A run's job, made again in another process: on another device, and from another folder."""

from __future__ import annotations

import glob
import logging
import os
import re
import shlex
from dataclasses import replace
from typing import Any

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.remote import is_url
from tokenmill.loader.mixture_spec import parse_mixture
from tokenmill.runs.folder import RunFolder, RunRecord
from tokenmill.tasks.classification import ImageClassification
from tokenmill.tasks.cloze import ClozeTuning
from tokenmill.tasks.language import LanguageModeling
from tokenmill.tasks.multitask import MultiTask
from tokenmill.tasks.own_task import Task
from tokenmill.tasks.record_task import RecordTask
from tokenmill.tasks.transformers_models import TransformersModeling
from tokenmill.tasks.translation import Translation, pair_files
from tokenmill.train.experiment import Experiment, Job, recorded_experiment
from tokenmill.train.settings import PlacementConfig

logger = logging.getLogger(__name__)


def rebuilt_job(run: RunFolder, record: RunRecord, device: str) -> Job:
    """The job that `record` describes, on `device`. Its model awaits a checkpoint's weights."""
    try:
        experiment = recorded_experiment(record)
    except ConfigError as error:
        raise ConfigError(
            f"the config of {run.path} cannot be rebuilt: {error} If your own file defines it, "
            "pass --import FILE."
        ) from None
    folder = other_working_folder(record)
    _warn_of_own_paths(experiment, folder)
    experiment = _for_scoring(experiment, folder, placed=device == "auto")
    if isinstance(experiment, ClozeTuning | Translation):  # The run has their shape and tokenizer.
        start: Any = replace(experiment.model, init_from=str(run.path))
        experiment = replace(experiment, model=start) if run.checkpoints.steps() else experiment
    job = replace(experiment, train=replace(experiment.train, device=device)).prepare()
    for key, content in record.fingerprints.items():
        if job.fingerprints.get(key) != content:
            raise DataError(f"{key} is no longer the data that {run.path} read. Put that back.")
    return job


def _warn_of_own_paths(experiment: Experiment, folder: str | None) -> None:
    tasks = experiment.tasks.values() if isinstance(experiment, MultiTask) else [experiment]
    if folder and (own := [type(task).__name__ for task in tasks if isinstance(task, Task)]):
        message = "%s was trained from %s. If it opens relative paths, evaluate it from there."
        logger.warning(message, own[0], folder)


def runs_own_code(job: Job) -> bool:
    return any(isinstance(each.config, Task) for each in job.tasks.values() or [job])


def other_working_folder(record: RunRecord) -> str | None:
    """The folder that the run was started in, unless it is the current one, or is gone: the whole
    project may have been moved here.
    """
    folder = record.working_folder
    return folder if folder and os.path.isdir(folder) and folder != os.getcwd() else None


def _for_scoring(experiment: Any, folder: str | None, *, placed: bool) -> Experiment:
    if not placed:
        experiment = replace(experiment, placement=PlacementConfig())
    if isinstance(experiment, MultiTask):
        tasks = {k: _for_scoring(x, folder, placed=placed) for k, x in experiment.tasks.items()}
        return replace(experiment, tasks=tasks)
    if start := _model_source(experiment):
        # A task's own `build` may read it. For the others, the checkpoint replaces those weights.
        kept = _joined(folder or "", start) if isinstance(experiment, Task) else None
        experiment = replace(experiment, model=replace(experiment.model, init_from=kept))
    if folder is not None and (paths := _data_from(folder, experiment)):
        experiment = replace(experiment, data=replace(experiment.data, **paths))
    return experiment


def _model_source(experiment: Experiment) -> str | None:
    has_model = LanguageModeling, ImageClassification, Task
    return experiment.model.init_from if isinstance(experiment, has_model) else None


def _data_from(folder: str, experiment: Experiment) -> dict[str, str]:
    """The `data.*` keys that hold paths, with the relative ones starting from `folder`."""
    if isinstance(experiment, TransformersModeling) and experiment.reads_records:
        return {key: _patterns(folder, text) for key, text in experiment.data.mixtures().items()}
    if isinstance(experiment, ClozeTuning):
        return {key: _joined(folder, path) for key, path in experiment.data.named().items()}
    if isinstance(experiment, Translation):
        named_pairs = experiment.data.named().items()
        paths = {key: _pair(folder, text) for key, text in named_pairs}
        own = experiment.data.tokenizer and _joined(folder, experiment.data.tokenizer)
        return paths | ({"tokenizer": own} if own and os.path.exists(own) else {})
    if isinstance(experiment, LanguageModeling):
        return {key: _mixture(folder, text) for key, text in experiment.data.mixtures().items()}
    if isinstance(experiment, ImageClassification):
        return {"train": _joined(folder, experiment.data.train or "")}
    if isinstance(experiment, RecordTask):
        data = experiment.data
        named = {"train": data.train, "valid": data.valid, "test": data.test}
        return {key: _patterns(folder, text) for key, text in named.items() if text}
    return {}


def _joined(folder: str, path: str) -> str:
    return path if is_url(path) else os.path.join(folder, path)


def _pair(folder: str, text: str) -> str:
    if text.startswith("tfrecord"):
        return _patterns(folder, text)
    paths = [text] if os.path.isfile(_joined(folder, text)) else pair_files(text)
    joined = [_joined(folder, path) for path in paths]
    return shlex.join(joined) if len(joined) > 1 else joined[0]


def _mixture(folder: str, text: str) -> str:
    whole = _joined(folder, text)
    if any(os.path.exists(whole + end) for end in ("", ".idx", ".json")):
        return whole
    words = []
    for path, weight in parse_mixture(text):
        words += [] if weight is None else [repr(weight)]
        words.append(_joined(folder, path))
    return shlex.join(words)


def _patterns(folder: str, text: str) -> str:
    """Each is `type:glob,glob`, and in a mixture follows its weight."""
    # A space or a comma would split the pattern, so a wildcard stands for it.
    start = re.sub(r"[\s,]", "?", glob.escape(folder))

    def moved(found: re.Match[str]) -> str:
        return found[1] + ",".join(_joined(start, each) for each in found[2].split(","))

    rest = r"\S+" if text.lstrip()[:1] in "0123456789." else ".+"
    return re.sub(rf"\b((?!iota)\w+:)({rest})", moved, text)
