"""`train.benchmarks`: scoring the model of a running job, on all of its ranks."""

from __future__ import annotations

from tokenmill.core.errors import ConfigError
from tokenmill.core.ranks import current_ranks
from tokenmill.decoding.conventions import Conventions
from tokenmill.evaluate.benchmark_files import named_files
from tokenmill.evaluate.benchmarks import exam_of
from tokenmill.evaluate.requests import RequestEncoder
from tokenmill.evaluate.trees import TreeScorer
from tokenmill.runs.folder import TextFormat
from tokenmill.tasks.token_prediction import PredictTokens
from tokenmill.train.driver import TorchDriver
from tokenmill.train.experiment import Job
from tokenmill.train.hooks import Scores


def benchmarks_of(job: Job) -> Scores:
    settings, driver = job.config.train, job.driver
    if not (files := named_files(settings.benchmarks)):
        return dict
    if not (isinstance(driver, TorchDriver) and isinstance(driver.task, PredictTokens)):
        raise ConfigError("train.benchmarks is for the lm.* experiments. Unset it.")
    if job.tokenizer is None or job.batch_spec is None:
        raise ConfigError(
            "train.benchmarks needs a tokenizer, and a bare Megatron pair records none. Add it "
            "with `tokenmill convert --tokenizer`."
        )
    model, layout = driver.task.model, job.text_format or TextFormat()
    eod = job.special_ids.get("eod")
    conventions = Conventions(
        start_ids=layout.start_ids or (),
        end_ids=layout.end_ids or (() if eod is None else (eod,)),
        objective=job.batch_spec.objective,
    )
    assert model.config.max_positions is not None
    sizes = model.config.max_positions, model
    encoder, limit = RequestEncoder(job.tokenizer, conventions, *sizes), settings.benchmark_limit
    exams = {name: exam_of(name, file, encoder, 0, limit) for name, file in files.items()}
    answer = TreeScorer(
        model, driver.device, encoder.block_step, driver.probe, driver.share, current_ranks()
    )
    return lambda: {
        f"benchmark/{name}": exam.figures(answer(exam.requests, name))
        for name, exam in exams.items()
    }
