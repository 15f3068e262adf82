"""Where a loader stands among its passes over the data, and the saved form of that."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import DataError, require_whole
from tokenmill.core.formats import StateFormat
from tokenmill.core.ranks import Share

FORMAT = StateFormat(owner="sampler", saved_by="state_dict()", version=1)

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Size = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]


class EpochStretch(msgspec.Struct, kw_only=True):
    """A part of an epoch that was cut into batches in one way."""

    step_samples: Size  # Over all ranks.
    drop_last: bool
    bucket_steps: Size = 1
    samples: Count = 0  # Delivered, over all ranks.


class EpochPosition(msgspec.Struct, kw_only=True):
    epoch: Count = 0
    stretches: list[EpochStretch] = []
    checksum: Count = 0  # Of the indices delivered, where the order is not ours to compute.

    @property
    def samples(self) -> int:
        return sum(stretch.samples for stretch in self.stretches)


class Saved(EpochPosition, kw_only=True):
    """Nothing in it depends on the rank, so any rank's state serves every other."""

    version: int = FORMAT.version
    kind: str
    length: Count
    seed: Count = 0
    shuffle: bool = False
    fingerprint: str = ""  # Of whatever else decides the order.


class Dealing(NamedTuple):
    """How an order becomes one rank's batches."""

    batch_size: int
    drop_last: bool
    share: Share
    pad: bool | None  # Evens the ranks out by repeating (True) or dropping (False), or does not.


class PlannedStep(NamedTuple):
    """One rank's batch, and what the position becomes once it is delivered."""

    indices: Ints
    samples: int  # Within the last stretch.
    checksum: int = 0
    repeats: int = 0  # 1 if the last index only evens the ranks out.


class Passes(ABC):
    """An order for each epoch. Steps may be planned ahead: only `deliver` moves the position."""

    _kind: str
    seed = 0
    shuffle = False

    def __init__(self, length: int) -> None:
        self._length = length
        self._position = EpochPosition()
        self._begun = False
        self._chosen = False  # Whether `set_epoch` named the epoch under way.
        self._ranks: tuple[Share, bool | None] | None = None  # If chosen by `set_distributed`.

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the order until a pass ends. A loaded position is left only for a later epoch."""
        require_whole(0, epoch=epoch)
        # A saved epoch is ahead of the user's count if they ran a pass without `set_epoch`.
        resuming = not self._begun and self._position.samples > 0 and epoch <= self.epoch
        if not resuming and (self._begun or epoch != self.epoch):
            self._move(EpochPosition(epoch=int(epoch)))
        self._chosen = True

    def state_dict(self) -> dict[str, Any]:
        """The order in use and what all ranks were given of it, as JSON values."""
        saved = Saved(
            **msgspec.structs.asdict(self._position),
            kind=self._kind,
            length=self._length,
            seed=self.seed,
            shuffle=self.shuffle,
            fingerprint=self._fingerprint(),
        )
        return msgspec.to_builtins(saved)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give what `state` had not seen, under its seed and shuffle."""
        saved = FORMAT.parse(state, Saved, _require_all_fields)
        for name, ours in ("kind", self._kind), ("length", self._length):
            if getattr(saved, name) != ours:
                raise DataError(
                    f"The state was saved with {name} {getattr(saved, name)!r}, and this sampler "
                    f"has {name} {ours!r}. Load it with the same kind of sampler and the same data."
                )
        if saved.fingerprint != self._fingerprint():
            raise DataError(
                "The state was saved with other sample lengths, indices, seeds or ratios, so its "
                "order cannot be rebuilt. Load it with the same data and sampler arguments."
            )
        self._check(saved)
        self.seed, self.shuffle = saved.seed, saved.shuffle
        self._move(
            EpochPosition(epoch=saved.epoch, stretches=saved.stretches, checksum=saved.checksum)
        )

    def _move(self, position: EpochPosition) -> None:
        self._position, self._begun, self._chosen = position, False, False

    def _restart(self) -> None:
        """Go back to the first epoch, for a pass that shares the samples without repeats."""
        self._move(EpochPosition())
        if self._ranks:
            self._ranks = self._ranks[0], None

    def _resize(self, length: int) -> None:
        """Follow a data set that gained or lost rows."""
        self._length = length
        self._abandon()

    def _abandon(self) -> None:
        """Go to the start of an epoch: the next, if a pass was begun that nobody chose."""
        moves_on = self._begun and not self._chosen
        self._position, self._begun = EpochPosition(epoch=self.epoch + moves_on), False

    def _begin(self, dealing: Dealing) -> tuple[EpochPosition, Iterator[PlannedStep]]:
        """Start a pass. One that is unfinished is abandoned."""
        if self._begun:
            self._abandon()
        steps = self._steps(self._position, dealing)
        self._begun = True
        return self._position, steps

    def _finish(self, position: EpochPosition) -> None:
        if position is self._position:
            self._move(EpochPosition(epoch=position.epoch + 1))

    def _fingerprint(self) -> str:
        return ""

    @abstractmethod
    def _check(self, saved: Saved) -> None:
        """Refuse a position that this order does not have."""

    @abstractmethod
    def _steps(self, position: EpochPosition, dealing: Dealing) -> Iterator[PlannedStep]:
        """What is left after `position`, which at once gains the stretch that they belong to."""

    @abstractmethod
    def _count(self, dealing: Dealing) -> int:
        """This rank's batches in a whole pass."""


def deliver(position: EpochPosition, step: PlannedStep) -> None:
    position.stretches[-1].samples, position.checksum = step.samples, step.checksum


def _require_all_fields(state: dict[str, Any]) -> None:
    if missing := [name for name in Saved.__struct_fields__ if name not in state]:
        raise FORMAT.damaged(f"it has no {', '.join(missing)}")
