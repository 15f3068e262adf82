"""What an order says about rows: which ranges of a corpus's token stream each one holds."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from tokenmill.core.arrays import Ints
from tokenmill.order.permutation import Keys


class Pieces(NamedTuple):
    """Ranges of the stream, row after row. Row r has `row_offsets[r]` to `row_offsets[r + 1]`."""

    starts: Ints
    stops: Ints
    row_offsets: Ints
    keys: Keys  # For each row: all its randomness, drawn from seed, source, epoch and sample.
    flags: Ints  # For each piece: what its order wants the objective to know about it.


class RowOrder(Protocol):
    """The endless series of one corpus's samples, a row each. It keeps no cursor."""

    @property
    def samples_per_epoch(self) -> int: ...

    @property
    def tokens_left_out(self) -> int:
        """Tokens of the corpus that are in no sample of an epoch."""

    def pieces(self, samples: range) -> Pieces:
        """The rows of consecutive `samples`, which count from 0 and on through the epochs."""


@runtime_checkable
class CountsEpochs(Protocol):
    """An order whose passes over the corpus are not `samples / samples_per_epoch`."""

    def epochs_at(self, samples: int) -> float: ...


@runtime_checkable
class Seekable(Protocol):
    """An order that cannot find a sample by arithmetic, and so saves where it was."""

    def mark(self, samples: int) -> list[int]:
        """What `restore` needs to go on at once after `samples`."""

    def restore(self, mark: Sequence[int]) -> None: ...


class OrderWindow(NamedTuple):
    """Consecutive samples that read only a part of the corpus."""

    samples: range
    ranges: Callable[[], tuple[Ints, Ints]]  # The starts and stops of that part.

    def shifted(self, samples: int) -> "OrderWindow":
        return self._replace(
            samples=range(self.samples.start + samples, self.samples.stop + samples)
        )


@runtime_checkable
class Windowed(Protocol):
    """An order that reads its corpus a window at a time."""

    def window(self, sample: int) -> OrderWindow | None:
        """The one that `sample` is in. None if that is the whole corpus."""


class OverlappingRows:
    """The base of orders that draw rows which share text. Their epochs are never cut anew."""
