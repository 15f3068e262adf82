"""A record loader's saved state. Waiting examples are in it by number, not by content."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from tokenmill.core.errors import DataError
from tokenmill.core.formats import require_version
from tokenmill.order.shuffle import ORDER_VERSION

_FORMAT = "tokenmill record loader"
_VERSION = 1
_REMEDY = "Pass what RecordLoader.state_dict() returned, unchanged."

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Reference = tuple[Count, Count, Count]  # A source, a record's number in it, and its key.


class Cursor(msgspec.Struct, kw_only=True):
    fingerprint: str
    read: Count = 0  # Over all epochs, the dropped records included.
    dropped_by_processor: Count = 0
    dropped_too_long: Count = 0


class SavedBuckets(msgspec.Struct, kw_only=True):
    bounds: list[Count]
    accepted: Count
    histogram: list[tuple[Count, Count]]
    ready: list[Annotated[list[Reference], msgspec.Meta(min_length=1)]]
    waiting: list[Reference]


class State(msgspec.Struct, kw_only=True):
    """Every rank has the same one."""

    format: str = _FORMAT
    version: int = _VERSION
    order_version: int = ORDER_VERSION
    settings: dict[str, Any]
    world_size: Count
    mixed: Count  # The batches, or else the records, that these weights have dealt.
    sources: list[Cursor]
    buckets: list[SavedBuckets]  # One for each source, or one for all.

    def to_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self))

    @staticmethod
    def from_dict(saved: object) -> State:
        if not isinstance(saved, Mapping) or saved.get("format") != _FORMAT:
            raise DataError(f"This is not a record loader's state. {_REMEDY}")
        for name, known in ("version", _VERSION), ("order_version", ORDER_VERSION):
            require_version(saved.get(name), "The record loader's state", version=known, field=name)
        try:
            return msgspec.convert(saved, State)
        except msgspec.ValidationError as error:
            raise damaged(str(error)) from None


def damaged(cause: str) -> DataError:
    return DataError(f"The record loader's state is damaged: {cause}. {_REMEDY}")
