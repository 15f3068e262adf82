"""The `mt.*` experiments: from a text or from frames to a text, in length buckets."""

from __future__ import annotations

import glob
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tokenmill.core.config import kind, require_counts
from tokenmill.core.errors import ConfigError, DataError, import_extra
from tokenmill.core.remote import is_url
from tokenmill.decoding.beams import BeamSearch
from tokenmill.decoding.translating import source_ids, text_ids, translate
from tokenmill.models.devices import upload
from tokenmill.models.loss import scored_positions
from tokenmill.models.pretrained import find_pretrained
from tokenmill.models.translator import Translator, TranslatorConfig
from tokenmill.readers.example import decode_example
from tokenmill.readers.indexed import RecordFiles
from tokenmill.records.loader import RecordLoader
from tokenmill.tasks.initial_model import initial_model
from tokenmill.tasks.record_task import FixedBatches
from tokenmill.tokenizers.base import Tokenizer, require_same_tokenizer
from tokenmill.tokenizers.loading import load_tokenizer
from tokenmill.tokenizers.training import Training
from tokenmill.train.driver import TorchDriver
from tokenmill.train.experiment import Decoded, Experiment, Job
from tokenmill.train.loop import Batch
from tokenmill.train.task_module import Metrics, TaskModule

_TOKENIZER_PAIRS = 500_000  # A new tokenizer learns from so many, taken evenly.
_HEADING = r"[a-z]{2}([-_][a-z]{2})?|(source|src|target|tgt|trg|input|output|translation)\w*"
_COUNTED_PAIRS = 20_000  # The length of an epoch is worked out from so many.


@dataclass(frozen=True, kw_only=True)
class PairData:
    """Each set is two files whose lines correspond, as in "train.en train.de"; one file with a tab
    in each line; or tfrecord:PATTERN.
    """

    train: str | None = None
    valid: str | None = None
    test: str | None = None
    source_key: str = "source"  # In TFRecords: a text, or with model.frame_width, floats.
    target_key: str = "target"
    tokenizer: str | None = None  # Unset: a BPE is learned from both sides of data.train,
    vocab_size: int = 4000  # of this size.
    bucket_upper_bound: tuple[int, ...]  # Of the longer side, in tokens or frames.
    bucket_batch_limit: tuple[int, ...]  # Rows per step, over all ranks.

    def __post_init__(self) -> None:
        require_counts(self, "data", "vocab_size")

    def named(self) -> dict[str, str]:
        sets = {"train": self.train, "valid": self.valid, "test": self.test}
        return {key: text for key, text in sets.items() if text}


def pair_files(text: str) -> list[str]:
    """One or two paths, or a pattern."""
    if text.startswith("tfrecord") or os.path.isfile(text):
        return [text]
    try:
        return shlex.split(text) if " " in text.strip() else text.split(",")
    except ValueError as error:
        raise ConfigError(f"{text!r} cannot be split into paths ({error}). Quote them.") from None


class ParallelSet:
    """By number, a source and its target."""

    def __init__(self, key: str, data: PairData, frame_width: int | None) -> None:
        self._data, self._frame_width = data, frame_width
        names = pair_files(data.named()[key])
        self._are_examples = names[0].startswith("tfrecord")
        if len(names) > 2 or (frame_width and not self._are_examples):
            wanted = "tfrecord:PATTERN" if frame_width else "a source's file and a target's"
            raise ConfigError(f"data.{key} is {data.named()[key]!r}. Give {wanted}.")
        self._files = [RecordFiles(x if self._are_examples else _pattern(x)) for x in names]
        sizes = [len(each) for each in self._files]
        if len(set(sizes)) > 1:
            raise DataError(
                f"{names[0]} has {sizes[0]:,} lines and {names[1]} has {sizes[1]:,}. Give files "
                "whose lines correspond."
            )
        if not sizes[0]:
            raise DataError(f"{names[0]} is empty. Give data.{key} some pairs.")
        self.fingerprint = " ".join(each.fingerprint for each in self._files)

    def __len__(self) -> int:
        return len(self._files[0])

    def __getitem__(self, number: int) -> tuple[Any, str]:
        try:
            return self._pair([each[number] for each in self._files])
        except (DataError, UnicodeDecodeError) as error:
            raise DataError(f"{self._files[0].place(number)}: {error}. Correct it.") from None

    def evenly(self, count: int) -> Iterator[tuple[Any, str]]:
        return map(self.__getitem__, range(0, len(self), -(-len(self) // count)))

    def doubts(self) -> Iterator[str]:
        """A table as a spreadsheet saves it would be taken word for word."""
        if len(self._files) > 1 or self._are_examples:
            return
        place = self._files[0].place
        if all(re.fullmatch(_HEADING, side, re.IGNORECASE) for side in self[0]):
            yield f"{place(0)} looks like a header, and is taken as a pair. Remove it."
        for number in range(min(len(self), _COUNTED_PAIRS)):
            if any(re.fullmatch(r'".*"".*"', side) for side in self[number]):
                yield f"{place(number)} has a cell in quotes, which are taken as text. Remove them."
                return

    def _pair(self, records: list[Any]) -> tuple[Any, str]:
        if not self._are_examples:
            sides = records if len(records) == 2 else records[0].split("\t")
            if len(sides) != 2:
                raise DataError(f"it has {len(sides) - 1} tabs, and one must part the two texts")
            return sides[0].strip(), sides[1].strip()
        example, keys = decode_example(records[0]), (self._data.source_key, self._data.target_key)
        if missing := [key for key in keys if not example.get(key)]:
            raise DataError(
                f"it has no {missing[0]!r}, but {', '.join(example)}; data.source_key and "
                "data.target_key name the features"
            )
        source, target = (example[key] for key in keys)
        if not self._frame_width:
            return _text(source, "source; for frames, set model.frame_width"), _text(
                target, "target"
            )
        if not isinstance(source[0], float) or len(source) % self._frame_width:
            raise DataError(f"its source is not frames of {self._frame_width} floats")
        return np.array(source, np.float32).reshape(-1, self._frame_width), _text(target, "target")


def _text(feature: list[Any], name: str) -> str:
    if len(feature) != 1 or not isinstance(feature[0], bytes):
        raise DataError(f"it has no text as its {name}")
    return feature[0].decode()


def _pattern(path: str) -> str:
    """A comma would part two patterns, so a wildcard stands for it."""
    return "text:" + (path if is_url(path) else glob.escape(path).replace(",", "?"))


class Translate(TaskModule):
    model: Translator
    per_token = True

    def __init__(self, model: Translator) -> None:
        super().__init__()
        self.model = model

    def loss_weight(self, batch: Batch) -> float:
        return float(batch["loss_mask"].sum())

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"tokens": self.loss_weight(batch), "rows": len(batch["loss_mask"])}

    def to_device(self, micro_batch: Batch, rows: range, device: torch.device) -> Batch:
        if "probe" in micro_batch:
            return micro_batch
        scored = upload(scored_positions(micro_batch["loss_mask"]), device)
        more = {"scored": scored, "weight": self.loss_weight(micro_batch)}
        return {**super().to_device(micro_batch, rows, device), **more}

    def forward(self, batch: Batch) -> Metrics:
        if "probe" in batch:
            batch["probe"](self.model)
            return {}
        model = self.model
        states = model.decode(batch["ids"], model.encode(batch["source"], batch["real"] > 0))
        loss = model.softmax.summed_loss(
            states, batch["targets"], batch["loss_mask"], batch["scored"]
        )
        return {"loss": (loss, batch["weight"])}


@kind("translation")
@dataclass(frozen=True, kw_only=True)
class Translation(Experiment):
    data: PairData
    model: TranslatorConfig

    def prepare(self) -> Job:
        if not self.data.train:
            raise ConfigError(
                'data.train is not set. Name two files: --set data.train="train.en train.de"'
            )
        sets = {
            key: ParallelSet(key, self.data, self.model.frame_width) for key in self.data.named()
        }
        tokenizer = self._tokenizer(sets["train"])
        batches = self._loader(sets["train"], tokenizer, seed=self.seed)
        limits = self.data.bucket_batch_limit
        train = self.train.in_steps(partial(self._steps_per_epoch, sets["train"], tokenizer))
        size = max(self.model.vocab_size or 0, tokenizer.vocab_size)
        config = replace(
            self,
            model=replace(self.model, vocab_size=size),
            train=train.resolved(batch_size=max(limits)),
        )
        model = initial_model(config.model, self.seed)
        driver = TorchDriver(Translate(model), config, limits)
        fixed = {
            key: FixedBatches(self._loader(pairs, tokenizer, repeat_count=1), train.eval_batches)
            for key, pairs in sets.items()
            if key != "train"
        }

        def decode(name: str, search: BeamSearch, limit: int | None) -> Decoded:
            pairs = [sets[name][number] for number in range(len(sets[name]))]
            sources, wanted = [x for x, _ in pairs], [y for _, y in pairs]
            texts = driver.probe(lambda model: translate(model, tokenizer, sources, search, limit))
            shown = (x if isinstance(x, str) else f"frames {n}" for n, x in enumerate(sources, 1))
            return Decoded(_scores(texts, wanted), list(zip(shown, texts, strict=True)))

        return Job(
            config=config,
            driver=driver,
            batches=batches,
            eval_sets={"valid": fixed["valid"]} if "valid" in fixed else {},
            test_sets={"test": fixed["test"]} if "test" in fixed else {},
            decode_set=decode,
            fingerprints={f"data.{key}": pairs.fingerprint for key, pairs in sets.items()},
            tokenizer=tokenizer,
            special_ids=tokenizer.special_ids,
            drops=partial(self._drops, batches),
            warnings=lambda: [line for pairs in sets.values() for line in pairs.doubts()],
            summary=f"{sum(p.numel() for p in model.parameters()):,} parameters on "
            f"{len(sets['train']):,} pairs ({driver.description})",
        )

    def _tokenizer(self, pairs: ParallelSet) -> Tokenizer:
        inherited = self.model.init_from and find_pretrained(self.model.init_from).tokenizer()
        if self.data.tokenizer is None:
            sides = (side for pair in pairs.evenly(_TOKENIZER_PAIRS) for side in pair)
            texts = (side for side in sides if isinstance(side, str))
            return inherited or Training(vocab_size=self.data.vocab_size).run(texts)
        tokenizer = load_tokenizer(self.data.tokenizer)
        if "eod" not in tokenizer.special_ids:
            raise ConfigError(f"{self.data.tokenizer} has no end token. Use another tokenizer.")
        if inherited:
            both = [("data.tokenizer", tokenizer), ("model.init_from", inherited)]
            fingerprints = [(name, each.fingerprint) for name, each in both]
            require_same_tokenizer(fingerprints, "Unset data.tokenizer", ConfigError)
        return tokenizer

    def _loader(self, pairs: ParallelSet, tokenizer: Tokenizer, **options: Any) -> RecordLoader:
        return RecordLoader(
            f"iota:{len(pairs)}",
            lambda number: self._example(tokenizer, *pairs[int(number)]),
            bucket_upper_bound=self.data.bucket_upper_bound,
            bucket_batch_limit=self.data.bucket_batch_limit,
            backend="torch",
            world_size=1,
            **options,
        )

    def _steps_per_epoch(self, pairs: ParallelSet, tokenizer: Tokenizer) -> float:
        keys = [self._example(tokenizer, *pair)[1] for pair in pairs.evenly(_COUNTED_PAIRS)]
        buckets = np.searchsorted(self.data.bucket_upper_bound, [x for x in keys if x >= 0])
        return len(pairs) / len(keys) * (1 / np.array(self.data.bucket_batch_limit))[buckets].sum()

    def _drops(self, loader: RecordLoader) -> list[str]:
        (counts,), most = loader.counts(), self.data.bucket_upper_bound[-1]
        line = (
            f"{counts['dropped_by_processor']:,} of the {counts['read']:,} pairs read, which had "
            f"an empty side or one beyond the last of data.bucket_upper_bound, {most}"
        )
        return [line] if counts["dropped_by_processor"] else []

    def _example(self, tokenizer: Tokenizer, source: Any, target: str) -> tuple[Any, int]:
        fields, length = _fields(tokenizer, source, target)
        is_kept = len(source) and target and length <= self.data.bucket_upper_bound[-1]
        return fields, length if is_kept else -1


def _fields(tokenizer: Tokenizer, source: Any, target: str) -> tuple[dict[str, Any], int]:
    end, ids = tokenizer.special_ids["eod"], text_ids(tokenizer, target)
    read = np.array(source_ids(tokenizer, source)) if isinstance(source, str) else source
    fields = {
        "source": read,
        "real": np.ones(len(read), np.int64),
        "ids": np.array([end, *ids]),
        "targets": np.array([*ids, end]),
        "loss_mask": np.ones(len(ids) + 1, np.float32),
    }
    return fields, max(len(read), len(ids) + 1)


def _scores(texts: Sequence[str], wanted: Sequence[str]) -> dict[str, float]:
    """sacreBLEU's default BLEU, and the word error rate."""
    bleu = import_extra("sacrebleu", "translate").corpus_bleu(texts, [wanted], force=True)
    distance = import_extra("rapidfuzz.distance.Levenshtein", "translate").distance
    errors = sum(distance(a.split(), b.split()) for a, b in zip(texts, wanted, strict=True))
    return {"bleu": bleu.score, "wer": errors / max(sum(len(x.split()) for x in wanted), 1)}
