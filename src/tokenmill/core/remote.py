"""Objects at fsspec URLs. Every request is retried for a bounded time, then fails in plain words.

Keys come from the environment or the store's own config files, never from a URL, because URLs
are written into manifests and logs.
"""

from __future__ import annotations

import errno
import io
import logging
import math
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from tokenmill.core.errors import ConfigError, StorageError, TokenmillError, import_extra
from tokenmill.core.files import StrPath
from tokenmill.core.keys import digest

_log = logging.getLogger(__name__)
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_KEYS = re.compile(
    r"://[^/]*@|://[^/:]*:(?!\d*(/|$))[^@]*@|[?&][\w-]*(key|secret|sig|token|credential)[\w-]*=",
    re.IGNORECASE,
)
_PART_BYTES = 16 << 20
_MAX_PARTS = 10_000  # S3's limit for one object.
_Result = TypeVar("_Result")
_filesystems: dict[tuple[Any, ...], Any] = {}


class Stat(NamedTuple):
    size: int
    version: str  # The ETag, or what the store has in its place.


def is_url(path: object) -> bool:
    """Whether `path` is a URL. One that holds keys is refused, and not repeated."""
    if not isinstance(path, str) or not (scheme := _URL.match(path)):
        return False
    if _KEYS.search(path):
        raise ConfigError(
            f"A URL that starts with {scheme[0]} holds a user name or a key, which would end up in "
            "manifests and logs. Take it out, and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY "
            "or fsspec's settings."
        )
    return True


def absolute(path: StrPath) -> str:
    """A name that means the same from any working folder."""
    return os.fspath(path) if is_url(path) else os.path.abspath(path)


def exists(path: str) -> bool:
    """For a URL, whether an object has that name; else whether anything local has."""
    return stat(path) is not None if is_url(path) else os.path.lexists(path)


def is_file(path: str) -> bool:
    return stat(path) is not None if is_url(path) else os.path.isfile(path)


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tokenmill")
    return Path(os.environ.get("TOKENMILL_CACHE") or usual).expanduser().absolute()


def working_path(path: str) -> Path:
    """Where this machine prepares what goes to `path`. A local path is its own."""
    if not is_url(path):
        return Path(path)
    folder, _, name = path.rpartition("/")
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
    return cache_folder() / "work" / digest(endpoint, folder) / name


def setting(name: str, default: float) -> float:
    """A number from the environment."""
    text = os.environ.get(name) or default
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ConfigError(f"{name} is {text!r}. Set it to a number of 0 or more, or unset it.")


def filesystem(url: str) -> tuple[Any, str]:
    """This process's fsspec file system for `url`, and the path in it. See `retried`."""
    import fsspec

    if not is_url(url):
        raise ConfigError(f"{url} is not a URL. Write it like s3://bucket/name.")
    protocol = url.partition("://")[0]
    if protocol in ("s3", "s3a"):
        # A client does not survive a fork, and reads the environment only once.
        key = os.getpid(), *sorted(x for x in os.environ.items() if x[0].startswith("AWS_"))
        if key not in _filesystems:
            _filesystems.setdefault(key, _s3(fsspec.config.conf.get("s3", {})))
        return _filesystems[key], _filesystems[key]._strip_protocol(url)
    try:
        return fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"{url} cannot be opened: {error}. Check its scheme.") from None


def _s3(configured: dict[str, Any]) -> Any:
    client = {
        "connect_timeout": 5,
        "read_timeout": 30,
        "max_pool_connections": 32,
        "retries": {"mode": "standard", "total_max_attempts": 1},
    }
    fs = import_extra("s3fs", "s3").S3FileSystem(
        config_kwargs=client | configured.get("config_kwargs", {}),
        use_listings_cache=False,
        skip_instance_cache=True,
    )
    fs.retries = 2  # Enough for a stale connection. `retried` waits out the rest.
    retried("s3://", fs.connect)
    return fs


def retried(url: str, request: Callable[[], _Result]) -> _Result:
    """The result of `request`, which is repeated while the store at `url` may yet recover."""
    patience, pause, since = setting("TOKENMILL_RETRY_SECONDS", 60), 0.1, None
    while True:
        try:
            return request()
        except TokenmillError:
            raise
        except Exception as error:  # Each store's library has exceptions of its own.
            if cause := _lasting(error):
                raise StorageError(f"{url}: {cause}") from error
            if since is None:
                since = time.monotonic()
                _log.warning("%s: %s. Trying again for %g s.", url, _plain(error), patience)
            if (left := since + patience - time.monotonic()) <= 0:
                raise StorageError(
                    f"{url}: the store still fails after {patience:g} s of retries "
                    f"({_plain(error)}). Check the server and AWS_ENDPOINT_URL, or raise "
                    "TOKENMILL_RETRY_SECONDS, then run this again."
                ) from error
            time.sleep(min(pause, left))
            pause = min(2 * pause, 5)


def _lasting(error: Exception) -> str | None:
    """The cause and the fix, if another try cannot help."""
    if isinstance(error, FileNotFoundError):
        return "no such object or bucket. Check the URL."
    if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
        return (
            "access is denied, or there are no keys. Check AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and the permissions."
        )
    response = getattr(error.__cause__, "response", None)
    details = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
    if (
        details.get("HTTPStatusCode") in (301, 400, 405, 416, 501)
        or getattr(error, "errno", None) in (errno.ENOSPC, errno.EISDIR, errno.ENOTDIR)
        or isinstance(error, ValueError | TypeError | NotImplementedError)
        or type(error).__name__ in ("ParamValidationError", "ProfileNotFound", "FileExpired")
    ) and "RequestTimeout" not in str(response):
        return f"{_plain(error)}. Check the URL and the store's settings."
    return None


def _plain(error: Exception) -> str:
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        if secret := os.environ.get(name):
            text = text.replace(secret, f"${name}")
    return re.sub(r"://[^/\s]*@", "://", text)


def _unless_missing(url: str, request: Callable[[], _Result]) -> _Result | None:
    try:
        return retried(url, request)
    except StorageError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise


def _stat(info: dict[str, Any]) -> Stat:
    names = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "created")
    version = next((info[name] for name in names if info.get(name)), "")
    return Stat(int(info.get("size") or 0), str(version).strip('"'))


def stat(url: str) -> Stat | None:
    """None if no object has this name. (A folder is none.)"""
    fs, path = filesystem(url)
    info = _unless_missing(url, lambda: fs.info(path))
    return _stat(info) if info and info["type"] == "file" else None


def require_object(url: str) -> Stat:
    if (found := stat(url)) is None:
        raise StorageError(f"{url}: no such object or bucket. Check the URL.")
    return found


def require_folder(url: str) -> None:
    """Fail if an object store has no such bucket. Other file systems make folders as needed."""
    fs, path = filesystem(url)
    if "s3" in fs.protocol:
        retried(url, lambda: fs.call_s3("list_objects_v2", Bucket=path, MaxKeys=1))


def listing(folder: str, *, deep: bool = False) -> dict[str, Stat]:
    """The objects in `folder` by their names in it, from all pages; if `deep`, at any depth."""
    fs, path = filesystem(folder)
    path = path.rstrip("/") + "/"
    found = _unless_missing(
        folder,
        lambda: list(fs.find(path, detail=True).values()) if deep else fs.ls(path, detail=True),
    )
    return {
        info["name"][len(path) :]: _stat(info)
        for info in found or ()
        if info["type"] == "file" and info["name"].startswith(path) and info["name"][-1] != "/"
    }


def read(url: str, start: int | None = None, stop: int | None = None) -> bytes:
    fs, path = filesystem(url)
    return retried(url, lambda: fs.cat_file(path, start=start, end=stop))


def read_if_present(url: str) -> bytes | None:
    return read(url) if stat(url) else None


def write(url: str, content: bytes) -> None:
    fs, path = filesystem(url)
    _make_parent(url)
    retried(url, lambda: fs.pipe_file(path, content))


def upload(file: StrPath, url: str) -> None:
    """In parts, if it is large. On S3 the object appears whole or not at all."""
    fs, path = filesystem(url)
    part = max(_PART_BYTES, -(-os.path.getsize(file) // _MAX_PARTS))
    options = {"chunksize": part} if "s3" in fs.protocol else {}
    _make_parent(url)
    retried(url, lambda: fs.put_file(os.fspath(file), path, **options))


def _make_parent(url: str) -> None:
    fs, path = filesystem(url)
    if not fs.async_impl:  # Object stores have no folders, and would make a bucket.
        retried(url, lambda: fs.makedirs(os.path.dirname(path), exist_ok=True))


def remove(url: str) -> None:
    fs, path = filesystem(url)
    _unless_missing(url, lambda: fs.rm_file(path))


def open_file(path: str) -> IO[bytes]:
    """A local file, or an object: that is read by ranges, and fails if it is replaced meanwhile."""
    return io.BufferedReader(_Ranges(path), 1 << 20) if is_url(path) else open(path, "rb")


class _Ranges(io.RawIOBase):
    def __init__(self, url: str) -> None:
        self._url, self._position = url, 0
        self._stat = require_object(url)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._stat.size)[whence] + offset
        return self._position

    def readall(self) -> bytes:
        content = bytearray(max(self._stat.size - self._position, 0))
        self.readinto(content)
        return bytes(content)

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._stat.size)
        if start >= stop:
            return 0
        content = read(self._url, start, stop)
        if len(content) != stop - start or stat(self._url) != self._stat:
            raise StorageError(f"{self._url} changed while it was read. Run this again.")
        buffer[: len(content)] = content
        self._position = stop
        return len(content)
