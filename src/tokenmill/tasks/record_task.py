"""A task of the user's own that reads record files, with the `data.*` keys for that."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

from tokenmill.core.config import require
from tokenmill.core.errors import ConfigError
from tokenmill.core.ranks import current_ranks
from tokenmill.records.loader import RecordLoader
from tokenmill.tasks.own_task import Task
from tokenmill.train.experiment import Batches, Job
from tokenmill.train.loop import Batch


@dataclass(frozen=True, kw_only=True)
class RecordData:
    """The `data.*` keys of a `RecordTask`: file patterns, and how a `RecordLoader` batches them."""

    train: str | None = None  # A pattern, or a mixture: "3 tfrecord:a@4 1 tfrecord:b@4".
    valid: str | None = None
    test: str | None = None
    bucket_upper_bound: tuple[int, ...]
    bucket_batch_limit: tuple[int, ...]  # Rows per step, over all ranks.
    use_within_batch_mixing: bool = False
    pad_to_max_seq_length: bool | int = False
    padding_value: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("bucket_upper_bound", "bucket_batch_limit"):
            values = getattr(self, name)
            require(isinstance(values, list | tuple), f"data.{name}", values, "a list")
            object.__setattr__(self, name, tuple(values))


@dataclass(frozen=True, kw_only=True)
class RecordTask(Task):
    """A `Task` on record files in length buckets, as in Lingvo. Derive from it, and define
    `process` and `metrics`.
    """

    data: RecordData

    @abstractmethod
    def process(self, record: Any) -> tuple[Mapping[str, Any], int]:
        """A record's fields and its bucket key, as for a `RecordLoader`."""

    def batches(self) -> Batches:
        """The loader of `data.train`."""
        if not self.data.train:
            raise ConfigError("data.train is not set. Name a pattern: --set data.train=tfrecord:F")
        return self._loader(_mixture(self.data.train), seed=self.seed)

    def validation_sets(self) -> Mapping[str, Callable[[], Iterable[Batch]]]:
        """The first `train.eval_batches` batches of `data.valid`, in a fixed shuffle."""
        return self._sets("valid")

    def test_sets(self) -> Mapping[str, Callable[[], Iterable[Batch]]]:
        """The same of `data.test`."""
        return self._sets("test")

    def prepare(self) -> Job:
        replicas = max(current_ranks().size // self.parallel.tensor, 1)
        limits = list(self.data.bucket_batch_limit)
        even = not any(limit % replicas for limit in limits)
        require(even, "data.bucket_batch_limit", limits, f"multiples of the {replicas} ranks")
        train, valid, test = self.batches(), self.validation_sets(), self.test_sets()
        job, sets = self._job(train, valid, test), {**valid, **test}
        # A subclass may have put loaders of its own in the place of these.
        contents = {
            f"data.{k}": x.loader.fingerprint
            for k, x in sets.items()
            if isinstance(x, FixedBatches)
        }
        if isinstance(train, RecordLoader):
            contents["data.train"] = train.fingerprint
            job = replace(job, drops=partial(_drops, train))
        return replace(job, fingerprints=contents)

    def _loader(self, patterns: str | list[tuple[str, float]], **options: Any) -> RecordLoader:
        return RecordLoader(
            patterns,
            self.process,
            bucket_upper_bound=self.data.bucket_upper_bound,
            bucket_batch_limit=self.data.bucket_batch_limit,
            use_within_batch_mixing=self.data.use_within_batch_mixing,
            pad_to_max_seq_length=self.data.pad_to_max_seq_length,
            padding_value=self.data.padding_value,
            world_size=1,
            **options,
        )

    def _sets(self, name: str) -> dict[str, FixedBatches]:
        if not (pattern := getattr(self.data, name)):
            return {}
        return {name: FixedBatches(self._loader(pattern, repeat_count=1), self.train.eval_batches)}


class FixedBatches:
    def __init__(self, loader: RecordLoader, batches: int) -> None:
        self.loader, self._start, self._batches = loader, loader.state_dict(), batches

    def __call__(self) -> Iterator[Batch]:
        self.loader.load_state_dict(self._start)
        return islice(self.loader, self._batches)


def _mixture(text: str) -> str | list[tuple[str, float]]:
    """A pattern starts with its type, so one that starts with a digit has weights."""
    if text.lstrip()[:1] not in "0123456789.":
        return text
    words = text.split()
    try:
        return list(zip(words[1::2], map(float, words[::2]), strict=True))
    except ValueError:
        raise ConfigError(
            f"data.train is {text!r}. Give a pattern such as tfrecord:train@4, or a weight before "
            "each of several."
        ) from None


def _drops(loader: RecordLoader) -> list[str]:
    return [
        f"of {each['read']:,} records read from source {number} of data.train, process dropped "
        f"{each['dropped_by_processor']:,}, and {each['dropped_too_long']:,} were too long"
        for number, each in enumerate(loader.counts())
        if each["dropped_by_processor"] or each["dropped_too_long"]
    ]
