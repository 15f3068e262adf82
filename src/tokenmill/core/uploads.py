"""S3's multipart uploads. Each part is retried by itself, and the object appears whole."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from tokenmill.core.errors import StorageError
from tokenmill.core.retries import is_missing, side_by_side
from tokenmill.core.stores import s3_request

PART_BYTES = 16 << 20
_MAX_PARTS = 10_000  # S3's limit for one object.
_PARTS_AT_ONCE = 4


class UploadLost(StorageError):
    """The store has dropped an unfinished upload, as a bucket's lifecycle rule does."""


class Upload(msgspec.Struct, frozen=True):
    """Any process may write any of its parts."""

    url: str
    id: str
    tags: list[str] = []  # Of its parts, once all have arrived.

    @classmethod
    def begin(cls, url: str) -> Upload:
        return cls(url, s3_request(url, "create_multipart_upload")["UploadId"])

    def write(self, number: int, start: int, chunks: Iterable[bytes | memoryview]) -> str:
        part = {"UploadId": self.id, "PartNumber": number + 1, "Body": b"".join(chunks)}
        return str(s3_request(self.url, "upload_part", **part)["ETag"])

    def complete(self, replaced: str | None = None) -> None:
        """May be repeated. `replaced` is the ETag of the old object, unless that is gone."""
        parts = [{"PartNumber": n, "ETag": tag} for n, tag in enumerate(self.tags, 1)]
        whole = {"UploadId": self.id, "MultipartUpload": {"Parts": parts}}
        try:
            s3_request(self.url, "complete_multipart_upload", **whole)
        except StorageError as error:
            if not is_missing(error.__cause__):
                raise
            if _etag(self.url) in (None, replaced):  # Or else an earlier try has got through.
                raise UploadLost(
                    f"{self.url}: the store has dropped its unfinished upload. Run this again with "
                    "--overwrite."
                ) from error.__cause__


def _etag(url: str) -> str | None:
    try:
        return str(s3_request(url, "head_object")["ETag"])
    except StorageError as error:
        if is_missing(error.__cause__):
            return None
        raise


def upload_in_parts(descriptor: int, size: int, url: str, progress: Path | None) -> None:
    """Send the first `size` bytes of an open file.

    With `progress`, a file in which to note each part, another call goes on where this one ended.
    The open file must then be the same.
    """
    if progress and (begun := _noted(progress, url)):
        try:
            return _send_parts(descriptor, size, *begun, progress)
        except StorageError as error:
            if not is_missing(error.__cause__):  # The store may have dropped it since.
                raise
    upload = Upload.begin(url)
    if progress:
        progress.write_text(json.dumps(upload.id) + "\n")
    _send_parts(descriptor, size, upload, {}, progress)


def _noted(progress: Path, url: str) -> tuple[Upload, dict[int, str]] | None:
    """The upload's id is the first line, and each further one has a part's number and ETag."""
    with suppress(FileNotFoundError, ValueError):  # A power cut may have torn it.
        upload_id, *parts = map(json.loads, progress.read_text().splitlines())
        return Upload(url, upload_id), dict(parts)
    return None


def _send_parts(
    descriptor: int, size: int, upload: Upload, sent: dict[int, str], progress: Path | None
) -> None:
    part_bytes = max(PART_BYTES, -(-size // _MAX_PARTS))

    def send(number: int) -> str:
        if number in sent:
            return sent[number]
        start = number * part_bytes
        length = min(part_bytes, size - start)
        if len(content := os.pread(descriptor, length, start)) < length:
            raise StorageError(f"The file for {upload.url} was cut while it went up. Try again.")
        tag = upload.write(number, start, [content])
        if progress:
            with open(progress, "a") as notes:
                notes.write(json.dumps([number, tag]) + "\n")
        return tag

    replaced = _etag(upload.url)
    tags = side_by_side(send, range(-(-size // part_bytes)), _PARTS_AT_ONCE)
    msgspec.structs.replace(upload, tags=tags).complete(replaced)
