"""A data set's collator settings: saved as data, and following a field that is renamed."""

from __future__ import annotations

import logging
from typing import Any

from tokenmill.collate.collator import Collator

_log = logging.getLogger(__name__)


def column_name(field: Any) -> Any:
    """The column in which a collator's field lies."""
    return field[0] if isinstance(field, tuple) and field else field


def settings_of(collator: Collator) -> dict[str, Any]:
    """The arguments of `collator_of`, less what is code."""
    pads = {}
    for field, setting in collator.input_fields.items():
        if setting.pop("pad_fn") is None:
            pads[field] = setting
        else:
            _log.warning("The pad_fn of %r is code and is not saved. Set it after load.", field)
    ignored = sorted(collator.ignore_fields, key=str)
    return {"backend": collator.backend, "pads": pads, "ignored": ignored}


def collator_of(backend: str | None, pads: dict[Any, Any], ignored: list[Any]) -> Collator:
    collator = Collator(backend)
    for field, setting in pads.items():
        collator.set_pad(field, **setting)
    return collator.set_ignore(*ignored)


def following(collator: Collator, old: str, new: str | None) -> Collator:
    """The collator for a table whose column `old` is now `new`, or with None is gone."""
    pads, ignored = collator.input_fields, collator.ignore_fields
    if old not in map(column_name, [*pads, *ignored]):
        return collator
    moved = {field: _moved(field, old, new) for field in [*pads, *ignored]}
    return collator_of(
        collator.backend,
        {moved[field]: pads[field] for field in pads if moved[field] is not None},
        [moved[field] for field in ignored if moved[field] is not None],
    )


def _moved(field: Any, old: str, new: str | None) -> Any:
    if column_name(field) != old:
        return field
    return (new, *field[1:]) if isinstance(field, tuple) and new is not None else new
