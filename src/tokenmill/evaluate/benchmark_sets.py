"""The built-in benchmarks: where each is published, and how a row becomes a question.

Prompts and cleaning are those of lm-evaluation-harness 0.4.13.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenmill.core.errors import DataError
from tokenmill.core.text import excerpt


class Row:
    """A record's fields, by type. A `DataError` here is a clause, to which its line is added."""

    def __init__(self, fields: Mapping[str, Any], prefix: str = "") -> None:
        self.fields, self._prefix = fields, prefix

    def __contains__(self, key: str) -> bool:
        return self.fields.get(key) is not None

    def get(self, key: str) -> Any:
        if key not in self:
            known = ", ".join(excerpt(str(name), 30) for name in self.fields if name in self)
            raise DataError(
                f"the field {self._prefix + key!r} is missing (it has {known or 'none'})"
            )
        return self.fields[key]

    def __getitem__(self, key: str) -> str:
        if not isinstance(value := self.get(key), str):
            raise self._wrong(key, "text")
        return value

    def inner(self, key: str) -> Row:
        if not isinstance(value := self.get(key), Mapping):
            raise self._wrong(key, "an object")
        return Row(value, f"{self._prefix}{key}.")

    def texts(self, key: str) -> list[str]:
        if isinstance(value := self.get(key), str):  # A cell of a table.
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                value = None
        if not (isinstance(value, list) and value and all(isinstance(x, str) for x in value)):
            raise self._wrong(key, 'a list of texts, such as ["yes", "no"]')
        return value

    def one_of(self, key: str, labels: list[str] | range) -> int:
        """The place of the field's value among `labels`."""
        spelled = list(map(str, labels))
        if (value := str(self.get(key)).strip()) not in spelled:
            raise self._wrong(key, f"one of {', '.join(spelled)}")
        return spelled.index(value)

    def _wrong(self, key: str, wanted: str) -> DataError:
        value = self.fields[key]
        shown = excerpt(value) if isinstance(value, str) else excerpt(repr(value))[1:].rstrip("'\"")
        return DataError(f"{self._prefix + key!r} is {shown}, not {wanted}")


class Question(NamedTuple):
    choices: list[tuple[str, str]]  # A context and a continuation each.
    answer: int
    group: str = ""  # Groups count equally in the score.
    gap: str = ""  # Before the answer of a solved example. The harness doubles LAMBADA's space.


def _choice(context: str, choices: list[str], answer: int, group: str = "") -> Question:
    return Question([(context, f" {choice}") for choice in choices], answer, group)


def _lambada(row: Row) -> Question:
    context, _, word = row["text"].rpartition(" ")
    return _choice(context, [word], 0)._replace(gap=" ")


def _hellaswag(row: Row) -> Question:
    def cleaned(text: str) -> str:
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}"
    endings = list(map(cleaned, row.texts("endings")))
    return _choice(cleaned(context), endings, row.one_of("label", range(len(endings))))


def _piqa(row: Row) -> Question:
    context = f"Question: {row['goal']}\nAnswer:"
    return _choice(context, [row["sol1"], row["sol2"]], row.one_of("label", range(2)))


def _arc(row: Row) -> Question:
    if "query" in row:  # LLM Foundry's layout.
        texts = row.texts("choices")
        return _choice(f"{row['query']}\nAnswer:", texts, row.one_of("gold", range(len(texts))))
    if isinstance(row.get("question"), Mapping):  # AI2's own.
        question, listed = row.inner("question")["stem"], row.inner("question").get("choices")
        each = [Row({"choices": x}).inner("choices") for x in _as_list(listed)]
        texts, labels = [x["text"] for x in each], [x["label"] for x in each]
    else:
        question, choices = row["question"], row.inner("choices")
        texts, labels = choices.texts("text"), choices.texts("label")
    return _choice(
        f"Question: {question}\nAnswer:", texts, row.one_of("answerKey", labels[: len(texts)])
    )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _winogrande(row: Row) -> Question:
    before, blank, after = row["sentence"].partition("_")
    if not blank:
        raise DataError("'sentence' has no _ for the blank")
    choices = [(before + row[key], f" {after.strip()}") for key in ("option1", "option2")]
    return Question(choices, row.one_of("answer", range(1, 3)))


def _boolq(row: Row) -> Question:
    key = "answer" if "answer" in row else "label"
    spelled = str(row.get(key)).lower()
    answer = int(spelled == "true") if spelled in ("false", "true") else row.one_of(key, range(2))
    return _choice(
        f"{row['passage']}\nQuestion: {row['question']}?\nAnswer:", ["no", "yes"], answer
    )


def _blimp(row: Row) -> Question:
    paradigm = str(row.fields.get("UID"))
    return _choice("", [row["sentence_good"], row["sentence_bad"]], 0, paradigm)


def _own(row: Row) -> Question:
    """The answer is a choice's number, from 0, or the choice itself."""
    context, choices, answer = row["context"], row.texts("choices"), row.get("answer")
    by_text = isinstance(answer, str) and (answer in choices or not answer.strip().isdecimal())
    if by_text and answer not in choices:
        raise DataError(f"'answer' is {excerpt(answer)}, which is none of the choices")
    if by_text and answer.isdecimal() and choices.index(answer) != int(answer) < len(choices):
        raise DataError(
            f"'answer' is the text {answer!r}, which could be a choice or a choice's number (in "
            "JSON, a number is always the choice's number)"
        )
    number = choices.index(answer) if by_text else row.one_of("answer", range(len(choices)))
    spaced = (x if context[-1:].isspace() or x[:1].isspace() else f" {x}" for x in choices)
    return Question([(context, each) for each in spaced], number)


_JOINED = [
    ("s '", "s'"),
    *((f" @{x}@ ", x) for x in "-,."),
    *((f" {x} ", f"{x} ") for x in ":;.!?,"),
]
_TIDIED = [*((" ".join("=" * n), "=" * n) for n in (4, 3, 2)), (" ° ", "°"), (" \n", "\n")]
_TIDIED += [("\n ", "\n"), (" N ", " 1 "), (" 's", "'s")]


def detokenized(page: str) -> str:
    """WikiText's words, which have spaces around all punctuation, as ordinary text."""
    for old, new in _JOINED:
        page = page.replace(old, new)
    for left, right in ("()", "[]", "{}", '""', "''"):
        enclosed = re.escape(left) + f"[^{re.escape(right)}]*" + re.escape(right)
        page = re.sub(enclosed, lambda x: x[0][0] + x[0][1:-1].strip() + x[0][-1], page)
    for old, new in _TIDIED:
        page = page.replace(old, new)
    return page


@dataclass(frozen=True)
class BenchmarkSet:
    question: Callable[[Row], Question] | None  # None: whole documents are scored.
    metrics: tuple[str, ...]
    repository: str = ""  # On the Hugging Face hub, with the folder of its Parquet files.
    folder: str = ""
    split: str = "validation"
    examples: str | None = "train"  # The split of few-shot examples. None: the scored one.


_ACC, _BOTH = ("acc",), ("acc", "acc_norm")
OWN = BenchmarkSet(_own, _BOTH)
SETS = {
    "lambada": BenchmarkSet(
        _lambada, ("acc", "perplexity"), "EleutherAI/lambada_openai", "default/", "test", None
    ),
    "hellaswag": BenchmarkSet(_hellaswag, _BOTH, "Rowan/hellaswag"),
    "piqa": BenchmarkSet(_piqa, _BOTH, "baber/piqa"),
    "arc_easy": BenchmarkSet(_arc, _BOTH, "allenai/ai2_arc", "ARC-Easy/", "test"),
    "arc_challenge": BenchmarkSet(_arc, _BOTH, "allenai/ai2_arc", "ARC-Challenge/", "test"),
    "winogrande": BenchmarkSet(_winogrande, _ACC, "allenai/winogrande", "winogrande_xl/"),
    "boolq": BenchmarkSet(_boolq, _ACC, "aps/super_glue", "boolq/"),
    "blimp": BenchmarkSet(_blimp, _ACC, "nyu-mll/blimp", "", "train", None),
    "wikitext": BenchmarkSet(
        None, (), "EleutherAI/wikitext_document_level", "wikitext-2-raw-v1/", "test", None
    ),
}
SETS["lambada_openai"], SETS["wikitext2"] = SETS["lambada"], SETS["wikitext"]
