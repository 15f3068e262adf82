"""`tune.glm.Cloze`: a GLM classifies by filling a pattern's blank with a label's words."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from tokenmill.core.arrays import Ints
from tokenmill.core.config import kind, require, require_counts
from tokenmill.core.errors import ConfigError, DataError, did_you_mean
from tokenmill.core.keys import digest
from tokenmill.core.nested import NestedMap
from tokenmill.core.text import excerpt
from tokenmill.models.devices import batches_ahead, find_device
from tokenmill.models.glm import GLM, GLMConfig
from tokenmill.models.pretrained import find_pretrained
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.rows import placed_rows
from tokenmill.tasks.initial_model import initial_model
from tokenmill.tasks.shuffled import ShuffledBatches, in_order
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.train.driver import TorchDriver
from tokenmill.train.experiment import Experiment, Job
from tokenmill.train.loop import Batch
from tokenmill.train.task_module import Metrics, TaskModule

_BLANK = "[MASK]"
_COLUMN = re.compile(r"\{([^{}]+)\}")
# The branch of a token in a row. Label n's own tokens are on the branch _OPENER + 1 + n.
_PADDING, _PART_A, _OPENER = 0, 1, 2


@dataclass(frozen=True, kw_only=True)
class ClozeData:
    train: str | None = None  # A table in any format that `preprocess` reads.
    valid: str | None = None
    test: str | None = None
    pattern: str | None = None  # Such as "{sentence} It was [MASK]." Braces hold a column's name.
    label: str = "label"  # The column of the labels.
    words: dict[str, str] = field(default_factory=dict)  # By label. They may name columns too.
    seq_length: int | None = (
        None  # Of Part A, whose longest text is cut to fit. Unset: the model's.
    )
    batch_size: int
    quoting: str | None = None  # "none": quotes in CSV and TSV are text.

    def __post_init__(self) -> None:
        require_counts(self, "data", "batch_size", "seq_length")
        has_blank = self.pattern is None or self.pattern.count(_BLANK) == 1
        require(has_blank, "data.pattern", self.pattern, f"a text with exactly one {_BLANK}")

    def named(self) -> dict[str, str]:
        sets = {"train": self.train, "valid": self.valid, "test": self.test}
        return {key: path for key, path in sets.items() if path}


@dataclass(frozen=True)
class _Question:
    part_a: list[int]
    blank: int
    answers: list[list[int]]  # Each label's ids.
    label: int


class LabelledRows:
    """A table's rows in GLM's layout. Part B holds every label's words, each on its own branch."""

    def __init__(self, path: str, data: ClozeData, tokenizer: Tokenizer, room: int) -> None:
        self._data, self._tokenizer, self._room = data, tokenizer, room
        self.cut, self.empty, self._questions = 0, 0, []
        try:
            rows = list(placed_rows(path, ReadOptions(quoting=data.quoting)))
        except DataError as error:
            raise DataError(str(error).replace("--quoting ", "data.quoting=")) from None
        for place, row in rows:
            try:
                self._questions.append(self._question(row))
            except DataError as error:
                raise DataError(f"{place}: {error}") from None
        if not self._questions:
            raise DataError(f"{path} has no rows. Give a table with some.")
        self.fingerprint = digest([vars(each) for each in self._questions])

    def __len__(self) -> int:
        return len(self._questions)

    def _question(self, row: Mapping[str, Any]) -> _Question:
        data, ids = self._data, self._tokenizer.special_ids
        label, known = _cell(row, data.label), list(data.words)
        if label not in known:
            raise DataError(
                f"the label {excerpt(label)} has no words. data.words has them for "
                f"{', '.join(known)}. Add it there, or correct the row."
            )
        names = _COLUMN.findall(" ".join([str(data.pattern), *data.words.values()]))
        texts = {name: _cell(row, name) for name in names}
        answers = [self._ids(f" {words.strip()}", texts) for words in data.words.values()]
        if not all(answers) or max(map(len, answers)) > self._room:
            raise DataError("a label's words are empty or too long. Correct them in data.words.")
        before, _, after = str(data.pattern).partition(_BLANK)
        in_pattern, whole = _COLUMN.findall(str(data.pattern)), dict(texts)
        while True:  # The blank swallows the space before it, which the words bring.
            head = [ids["cls"], *self._ids(before.rstrip(), texts)]
            part_a = [*head, ids["mask"], *self._ids(after, texts), ids["eos"]]
            if (excess := len(part_a) - self._room) <= 0:
                self.cut += texts != whole
                self.empty += not all(whole.values())
                return _Question(part_a, len(head), answers, known.index(label))
            if not texts[longest := max(in_pattern, key=lambda name: len(texts[name]))]:
                raise DataError("data.pattern alone does not fit. Raise data.seq_length.")
            texts[longest] = texts[longest][:-excess]

    def _ids(self, pattern: str, texts: Mapping[str, str]) -> list[int]:
        text = _COLUMN.sub(lambda found: texts[found[1]], pattern)
        return self._tokenizer.encode_reference([text], literal=True).ids.tolist()

    def batch(self, indices: Ints) -> NestedMap:
        """`places` and `targets`, [rows, labels, tokens], say which logits of Part B score what."""
        questions = [self._questions[n] for n in indices.tolist()]
        rows, labels = len(questions), len(self._data.words)
        first = max(len(each.part_a) for each in questions)  # Part B starts here in every row.
        width = first + 1 + max(sum(len(x) - 1 for x in each.answers) for each in questions)
        longest = max(len(answer) for each in questions for answer in each.answers)
        ids, branches, positions, blocks = np.zeros((4, rows, width), np.int64)
        places, targets, counted = np.zeros((3, rows, labels, longest), np.int64)
        for row, each in enumerate(questions):
            size, at = len(each.part_a), first + 1
            ids[row, :size], branches[row, :size] = each.part_a, _PART_A
            positions[row, :size], positions[row, first:] = range(size), each.blank
            ids[row, first], branches[row, first] = self._tokenizer.special_ids["sop"], _OPENER
            blocks[row, first] = 1
            for label, answer in enumerate(each.answers):
                own = slice(at, at := at + len(answer) - 1)
                ids[row, own], branches[row, own] = answer[:-1], _OPENER + 1 + label
                blocks[row, own] = range(2, len(answer) + 1)
                places[row, label, 1 : len(answer)] = np.arange(own.start, own.stop)
                places[row, label, 0] = first
                targets[row, label, : len(answer)], counted[row, label, : len(answer)] = answer, 1
        return NestedMap(
            input_ids=ids,
            branches=branches,
            position_ids=np.stack([positions, blocks], 1),
            places=places,
            targets=targets,
            counted=counted,
            labels=np.array([each.label for each in questions]),
        )


def _cell(row: Mapping[str, Any], name: str) -> str:
    if name not in row:
        raise DataError(f"it has no column {name!r}. {did_you_mean(name, row)}")
    if not isinstance(value := row[name], str | int | float):
        raise DataError(f"its {name!r} is {value!r:.40}. Give it a text or a number.")
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


class FillBlank(TaskModule):
    """A label scores the summed log-probability of its words. The loss is over the labels."""

    model: GLM

    def __init__(self, model: GLM) -> None:
        super().__init__()
        self.model = model

    def loss_weight(self, batch: Batch) -> float:
        return len(batch["labels"])

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"rows": len(batch["labels"])}

    def label_scores(self, batch: Batch) -> torch.Tensor:
        model, places, positions = self.model, batch["places"], batch["position_ids"]
        keys, queries = batch["branches"][:, None], batch["branches"][..., None]
        columns = torch.arange(keys.shape[2], device=keys.device)
        earlier = (columns <= columns[:, None]) & ((keys == queries) | (keys == _OPENER))
        visible = (keys == _PART_A) | (earlier & (keys != _PADDING))
        positions = positions if model.position_axes == 2 else positions[:, 0]
        states = model.states_under(visible, batch["input_ids"], positions)
        chosen = states.take_along_dim(places.flatten(1)[..., None], 1)
        log_probs = functional.linear(chosen, model.output_weight).float().log_softmax(2)
        at_targets = log_probs.gather(2, batch["targets"].flatten(1)[..., None]).view_as(places)
        return (at_targets * batch["counted"]).sum(2)

    def forward(self, batch: Batch) -> Metrics:
        scores, labels = self.label_scores(batch), batch["labels"]
        return {
            "loss": (functional.cross_entropy(scores, labels, reduction="sum"), len(labels)),
            "accuracy": ((scores.argmax(1) == labels).sum(), len(labels)),
        }


@dataclass(frozen=True, kw_only=True)
class ClozeModel:
    """The `model.*` keys. The shape is the pretrained model's."""

    init_from: str | None = None
    dropout: float = 0.1


@kind("cloze")
@dataclass(frozen=True, kw_only=True)
class ClozeTuning(Experiment):
    data: ClozeData
    model: ClozeModel

    def prepare(self) -> Job:
        data = self.data
        model_config, tokenizer = self.pretrained()
        most = model_config.max_positions or 0
        length = data.seq_length or most
        require(length <= most, "data.seq_length", length, f"at most the model's {most}")
        _require_distinct(data.words, tokenizer)
        sets = {k: LabelledRows(path, data, tokenizer, length) for k, path in data.named().items()}
        train = self.train.in_steps(lambda: len(sets["train"]) / data.batch_size)
        config = replace(self, train=train.resolved(batch_size=data.batch_size))
        model = initial_model(model_config, self.seed)
        driver = TorchDriver(FillBlank(model), config, [data.batch_size])
        whole = {key: partial(in_order, rows, data.batch_size) for key, rows in sets.items()}
        ahead = batches_ahead(find_device(train.device))
        return Job(
            config=config,
            driver=driver,
            batches=ShuffledBatches(sets["train"], data.batch_size, self.seed, ahead),
            eval_sets={"valid": whole["valid"]} if "valid" in sets else {},
            test_sets={"test": whole["test"]} if "test" in sets else {},
            fingerprints={f"data.{key}": rows.fingerprint for key, rows in sets.items()},
            tokenizer=tokenizer,
            special_ids=tokenizer.special_ids,
            warnings=partial(_warnings, sets, length),
            summary=f"{sum(p.numel() for p in model.parameters()):,} parameters on "
            f"{len(sets['train']):,} rows ({driver.description})",
        )

    def _require_keys(self) -> None:
        for key, is_set, example in [
            ("model.init_from", self.model.init_from, "runs/glm"),
            ("data.train", self.data.train, "train.csv"),
            ("data.pattern", self.data.pattern, "'{sentence} It was [MASK].'"),
            ("data.words", len(self.data.words) > 1, """'{"0": "bad", "1": "good"}'"""),
        ]:
            if not is_set:
                raise ConfigError(f"{key} is not set. Add one such as --set {key}={example}")
        wanted = "one that names a column in braces"
        require(
            bool(_COLUMN.search(str(self.data.pattern))), "data.pattern", self.data.pattern, wanted
        )

    def pretrained(self) -> tuple[GLMConfig, Tokenizer]:
        self._require_keys()
        name = str(self.model.init_from)
        found = find_pretrained(name)
        if not isinstance(config := found.config(), GLMConfig):
            raise ConfigError(f"model.init_from={name} is no GLM. Give one, such as lm.glm.Tiny's.")
        tokenizer, size = found.tokenizer(), config.vocab_size or 0
        roles = "cls", "mask", "sop", "eos"
        if tokenizer is None or any(tokenizer.special_ids.get(x, size) >= size for x in roles):
            raise ConfigError(
                f"{name} has no tokenizer with GLM's commands. Add one with `tokenmill export "
                f"{name} --tokenizer glm:NAME`."
            )
        return replace(config, init_from=name, dropout=self.model.dropout), tokenizer


def _require_distinct(words: Mapping[str, str], tokenizer: Tokenizer) -> None:
    seen: dict[tuple[int, ...], str] = {}
    for label, text in words.items():
        ids: Sequence[int] = tokenizer.encode(f" {text.strip()}")
        if not text.strip() or (tokenizer.special_ids.get("unk") in ids and "{" not in text):
            raise ConfigError(f"the label {label} has no words that the model knows. Give others.")
        if (other := seen.setdefault(tuple(ids), label)) != label:
            raise ConfigError(f"the labels {other} and {label} have the same words. Change one.")


def _warnings(sets: Mapping[str, LabelledRows], length: int) -> list[str]:
    found = [
        f"{rows.cut:,} of the {len(rows):,} rows of data.{key} were cut to fit {length} tokens."
        for key, rows in sets.items()
        if rows.cut
    ]
    found += [
        f"{rows.empty:,} of the {len(rows):,} rows of data.{key} have an empty text."
        for key, rows in sets.items()
        if rows.empty
    ]
    if "valid" not in sets:
        found.append("data.valid is not set, so no checkpoint is kept as the best.")
    return found
