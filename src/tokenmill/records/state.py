"""A record loader's saved state. Waiting examples are in it by number, not by content."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec

from tokenmill.core.formats import StateFormat, require_version
from tokenmill.order.shuffle import ORDER_VERSION

_NAME = "tokenmill record loader"
FORMAT = StateFormat(
    owner="record loader", saved_by="RecordLoader.state_dict()", name=_NAME, version=1
)

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Reference = tuple[Count, Count, Count]  # A source, a record's number in it, and its key.


class RecordCursor(msgspec.Struct, kw_only=True):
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


class RecordState(msgspec.Struct, kw_only=True):
    """Every rank has the same one."""

    format: str = _NAME
    version: int = FORMAT.version
    order_version: int = ORDER_VERSION
    settings: dict[str, Any]
    world_size: Count
    mixed: Count  # The batches, or else the records, that these weights have dealt.
    sources: list[RecordCursor]
    buckets: list[SavedBuckets]  # One for each source, or one for all.

    def to_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self))

    @staticmethod
    def from_dict(saved: object) -> RecordState:
        return FORMAT.parse(saved, RecordState, _require_same_order)


def _require_same_order(state: dict[str, Any]) -> None:
    found = state.get("order_version")
    require_version(found, FORMAT.what, version=ORDER_VERSION, field="order_version")
