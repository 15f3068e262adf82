"""Row numbers as a batch: `build` may run in a worker, and `finish` runs where it is used."""

from __future__ import annotations

import copy
import dataclasses
import logging
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from tokenmill.collate.collator import Collator, Column, Staged
from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, import_extra
from tokenmill.loader.prefetch import pinned, require_pinning
from tokenmill.tables.cells import copies
from tokenmill.tables.dataset import DataSet

_log = logging.getLogger(__name__)


def choose_collate_fn(dataset: Any, given: Any, backend: str | None) -> Any:
    """The user's function, for "auto" a copy of the data set's collator, for None the default."""
    default = Collator(backend)  # Refuses an unknown backend, whatever collates.
    if callable(given):
        return given
    if given is None and not isinstance(dataset, DataSet):  # A table has its own collator.
        torch = backend == "torch"
        return import_extra("torch.utils.data", "train").default_collate if torch else default
    if not isinstance(given, str) or given != "auto":
        raise ConfigError(
            f'collate_fn is {given!r} for a {type(dataset).__name__}. Give "auto", or a function '
            "of a list of rows."
        )
    own = getattr(dataset, "collator", None)
    return own.copy().set_backend(backend) if isinstance(own, Collator) else default


@dataclasses.dataclass(frozen=True)
class Fetcher:
    dataset: Any
    collate_fn: Callable[[list[Any]], Any]

    def build(self, indices: Ints) -> Any:
        """The batch, or with a Collator its arrays, which no framework has touched yet."""
        dataset, collator = self.dataset, self.collate_fn
        is_table = type(dataset).__getitem__ is DataSet.__getitem__  # Its rows are copies.
        if not isinstance(collator, Collator) or type(collator).__call__ is not Collator.__call__:
            rows = [dataset[index] for index in indices.tolist()]
            return collator(rows if is_table else copies(rows))
        if is_table:
            return collator.stage_columns(_columns(dataset, collator, indices), indices)
        staged = collator.stage([dataset[index] for index in indices.tolist()], indices)
        _detach(staged.fields)
        return staged


def _columns(dataset: DataSet, collator: Collator, indices: Ints) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    ignored = collator.ignore_fields
    for name in dataset.get_field_names():
        if name not in ignored:
            flat = dataset.flat_column(name)
            columns[name] = dataset.column_values(name, indices) if flat is None else flat
    return columns


def _detach(fields: dict[Any, Any]) -> None:
    """Copy what was passed through unpadded, so that changing a batch leaves the data alone."""
    for name, value in fields.items():
        if type(value) is list:
            fields[name] = copies(value)
        elif type(value) is dict:
            _detach(value)


def flatten_columns(dataset: Any) -> None:
    """Lay out a table's flat columns now, so that forked workers share them."""
    if isinstance(dataset, DataSet):
        for name in dataset.get_field_names():
            dataset.flat_column(name)


def finish(built: Any) -> Any:
    return built.finish() if isinstance(built, Staged) else built


def should_pin(backend: str | None) -> bool:
    """As in torch, a machine with no such device draws only a warning."""
    try:
        require_pinning(str(backend))
    except ConfigError as error:
        if backend != "torch":
            raise
        _log.warning("Batches will not be pinned: %s", error)
        return False
    return True


def pin(batch: Any) -> Any:
    """`batch` with all its tensors in page-locked memory."""
    if hasattr(type(batch), "pin_memory"):
        return pinned(batch)
    if isinstance(batch, Mapping):
        result = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        result.update({key: pin(value) for key, value in batch.items()})
        return result
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))(map(pin, batch))
    return batch
