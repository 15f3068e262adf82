"""A benchmark's requests, and its figures from their log-likelihoods."""

from __future__ import annotations

import logging
import math
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import StrPath
from tokenmill.evaluate.benchmark_files import hub_files, read_pages, read_rows
from tokenmill.evaluate.benchmark_sets import OWN, SETS, BenchmarkSet, Question, detokenized
from tokenmill.evaluate.requests import RequestEncoder, Scored

_log = logging.getLogger(__name__)
Answers = Sequence[tuple[float, bool]]
_EXAMPLES_SEED = 1234  # The harness's, so that the same examples are drawn.


class Exam(NamedTuple):
    requests: list[Scored]
    figures: Callable[[Answers], dict[str, float]]


def exam_of(
    name: str, file: StrPath | None, encoder: RequestEncoder, shots: int, limit: int | None
) -> Exam:
    benchmark = SETS.get(name, OWN)
    files = file or hub_files(name, benchmark, benchmark.split)
    if benchmark.question is None:
        return _exam_on_pages(name, list(islice(read_pages(files), limit)), encoder)
    places, questions = _questions(name, benchmark, files)
    seen: Counter[str] = Counter()
    numbers = []
    for number, question in enumerate(questions):
        seen[question.group] += 1
        numbers += [number] * (limit is None or seen[question.group] <= limit)
    examples = None
    if shots and not file and benchmark.examples:
        examples = _questions(name, benchmark, hub_files(name, benchmark, benchmark.examples))[1]
    asked = [questions[number] for number in numbers]
    prompts = _few_shot_prompts(name, asked, examples or questions, shots, examples is None)
    pairs = [(x + a, b) for x, each in zip(prompts, asked, strict=True) for a, b in each.choices]
    where = [places[number] for number in numbers for _ in questions[number].choices]
    requests, tally = encoder.pairs(pairs, where)
    warn_of(tally, name)
    counts = {"count": len(asked), **+tally}
    return Exam(requests, lambda answers: _figures(asked, answers, benchmark.metrics) | counts)


def warn_of(tally: Counter[str], title: str) -> None:
    if tally["cut"]:
        message = "%s: %d contexts are too long for the model, and lose their beginning."
        _log.warning(message, title, tally["cut"])
    if tally["unscored"]:
        _log.warning(
            "%s: %d continuations begin inside a token of their context. That part is unscored, as "
            "in lm-evaluation-harness. A space between the two avoids it.",
            *(title, tally["unscored"]),
        )


def _questions(name: str, benchmark: BenchmarkSet, files: Any) -> tuple[list[str], list[Question]]:
    assert benchmark.question is not None
    places, questions = [], []
    for place, row in read_rows(files):
        try:
            questions.append(benchmark.question(row))
        except DataError as error:
            advice = f"Fix the row, or check that this is {name}'s validation or test split"
            if benchmark is OWN:
                advice = (
                    "Questions of your own have a context, choices and an answer. For a published "
                    f"layout, put one of these names before the =: {', '.join(SETS)}"
                )
            raise DataError(f"{place}: {error}. {advice}.") from None
        places.append(place)
    if not questions:
        raise DataError(f"{files} has no rows, so {name} has no score. Check the file.")
    return places, questions


def _few_shot_prompts(
    name: str, asked: list[Question], examples: list[Question], shots: int, same_split: bool
) -> list[str]:
    """From the scored split one more example is drawn, since a question is not its own."""
    if not shots:
        return [""] * len(asked)
    if shots + same_split > len(examples):
        raise ConfigError(
            f"--shots is {shots}, and {name} has {len(examples) - same_split} examples. Lower it."
        )
    draws, prompts = random.Random(_EXAMPLES_SEED), []
    for question in asked:
        drawn = [x for x in draws.sample(examples, shots + same_split) if x is not question]
        prompts.append("".join(x.gap.join(x.choices[x.answer]) + "\n\n" for x in drawn[:shots]))
    return prompts


def _figures(asked: list[Question], answers: Answers, metrics: Sequence[str]) -> dict[str, float]:
    values: dict[str, list[float]] = {"acc": [], "acc_norm": [], "perplexity": []}
    left = iter(answers)
    for question in asked:
        sums, is_best = zip(*islice(left, len(question.choices)), strict=True)
        lengths = [max(len(text.removeprefix(" ")), 1) for _, text in question.choices]
        # With a single choice, the question is whether the model would have written it.
        for metric, scores in ("acc", sums), ("acc_norm", np.divide(sums, lengths)):
            values[metric].append(np.argmax(scores) == question.answer if sums[1:] else is_best[0])
        values["perplexity"].append(-sums[question.answer])
    groups = np.unique([each.group for each in asked], return_inverse=True)[1]
    figures: dict[str, float] = {}
    for metric in metrics:
        parts = [np.array(values[metric], float)[groups == n] for n in range(groups.max() + 1)]
        mean = float(np.mean([part.mean() for part in parts]))
        variances = (part.var(ddof=1) / len(part) if len(part) > 1 else math.nan for part in parts)
        error = math.sqrt(sum(variances)) / len(parts)
        if metric == "perplexity":
            mean, error = exp(mean), exp(mean) * error
        figures |= {metric: mean, f"{metric}_stderr": error}
    return figures


def _exam_on_pages(name: str, pages: list[tuple[str, str]], encoder: RequestEncoder) -> Exam:
    if not pages:
        raise DataError(f"The file of {name} has no text. Check it.")
    encoded = encoder.encode([detokenized(page) for _, page in pages])
    requests = [
        window
        for (place, _), ids in zip(pages, encoded, strict=True)
        for window in encoder.windows(ids, place)
    ]
    # As in the harness, words and bytes are those of the text as it is published.
    words = sum(len(re.split(r"\s+", page)) for _, page in pages)
    size = sum(len(page.encode()) for _, page in pages)

    def figures(answers: Answers) -> dict[str, float]:
        nats = nats_of(answers)
        return {
            "word_perplexity": exp(nats / words),
            "byte_perplexity": exp(nats / size),
            "bits_per_byte": nats / size / math.log(2),
            "count": len(pages),
        }

    return Exam(requests, figures)


def nats_of(answers: Iterable[tuple[float, bool]]) -> float:
    return -math.fsum(total for total, _ in answers)


def exp(exponent: float) -> float:
    return math.inf if exponent > 700 else math.exp(exponent)
