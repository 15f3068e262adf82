"""Uploads whose parts have all arrived, and that are completed when a corpus is published."""

from __future__ import annotations

from pathlib import Path

import msgspec

from tokenmill.core.files import atomic_write
from tokenmill.core.uploads import Upload

_PENDING = "pending"


def stage_uploads(stage: Path, uploads: list[Upload]) -> None:
    with atomic_write(stage / _PENDING) as file:
        file.write(msgspec.json.encode(uploads))


def staged_uploads(stage: Path) -> dict[str, Upload]:
    """By their URLs, indexes last."""
    if not (stage / _PENDING).exists():
        return {}
    uploads = msgspec.json.decode((stage / _PENDING).read_bytes(), type=list[Upload])
    return {each.url: each for each in sorted(uploads, key=lambda each: each.url.endswith(".idx"))}
