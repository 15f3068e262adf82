"""S3 objects that many processes upload in parts, and that appear when a corpus is published."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.core import remote
from tokenmill.core.errors import StorageError
from tokenmill.core.files import atomic_write

_PENDING = "pending"


class UploadLost(StorageError):
    """The store has dropped an unfinished upload, as a bucket's lifecycle rule does."""


class Upload(msgspec.Struct, frozen=True):
    url: str
    id: str
    tags: list[str] = []  # Of its parts, once all have arrived.

    @classmethod
    def begin(cls, url: str) -> Upload:
        return cls(url, _request(url, "create_multipart_upload")["UploadId"])

    def write(self, number: int, start: int, chunks: Iterable[bytes | memoryview]) -> str:
        part = {"UploadId": self.id, "PartNumber": number + 1, "Body": b"".join(chunks)}
        return str(_request(self.url, "upload_part", **part)["ETag"])

    def complete(self) -> None:
        """May be repeated. The old object must be gone, so that one found there is this one."""
        parts = [{"PartNumber": n, "ETag": tag} for n, tag in enumerate(self.tags, 1)]
        whole = {"UploadId": self.id, "MultipartUpload": {"Parts": parts}}
        try:
            _request(self.url, "complete_multipart_upload", **whole)
        except StorageError as error:
            if remote.stat(self.url) is not None:
                return
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            raise UploadLost(
                f"{self.url}: the store has dropped its unfinished upload. Run this again with "
                "--overwrite."
            ) from None


def _request(url: str, name: str, **arguments: Any) -> Any:
    fs, path = remote.filesystem(url)
    bucket, _, key = path.partition("/")
    return remote.retried(url, lambda: fs.call_s3(name, Bucket=bucket, Key=key, **arguments))


def stage_uploads(stage: Path, uploads: list[Upload]) -> None:
    with atomic_write(stage / _PENDING) as file:
        file.write(msgspec.json.encode(uploads))


def staged_uploads(stage: Path) -> dict[str, Upload]:
    """By their URLs, indexes last."""
    if not (stage / _PENDING).exists():
        return {}
    uploads = msgspec.json.decode((stage / _PENDING).read_bytes(), type=list[Upload])
    return {each.url: each for each in sorted(uploads, key=lambda each: each.url.endswith(".idx"))}
