"""What `data["name"]` gives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tokenmill.tables.cells import copied, copies

if TYPE_CHECKING:
    from tokenmill.tables.dataset import DataSet


class Column(Sequence[Any]):
    """A view of one field. It gives copies; assigning to an item changes the data set."""

    def __init__(self, dataset: DataSet, name: str) -> None:
        self._dataset, self.name = dataset, name

    @property
    def content(self) -> list[Any]:
        """The values, as a list."""
        return list(self)

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[Any]:
        return map(copied, self._dataset._cells(self.name))

    def __getitem__(self, key: Any) -> Any:
        cells = self._dataset._cells(self.name)
        if isinstance(key, slice):
            return copies(cells[key])
        if is_selection(key):
            return [self[index] for index in key]
        return copied(cells[self._dataset._row(key)])

    def __setitem__(self, index: int, value: Any) -> None:
        self._dataset._set_cell(self.name, self._dataset._row(index), value)

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, list | Column) else NotImplemented

    def __repr__(self) -> str:
        return repr(self._dataset._of({self.name: self._dataset._cells(self.name)}))


def is_selection(key: object) -> bool:
    """Whether `key` lists several row numbers."""
    return isinstance(key, list | range) or getattr(key, "ndim", 0) == 1
