"""Objects at fsspec URLs. Each request is retried for a bounded time, then fails in plain words."""

from __future__ import annotations

import fnmatch
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from itertools import compress
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar, cast

from tokenmill.core.errors import StorageError
from tokenmill.core.files import StrPath, storage_errors
from tokenmill.core.keys import digest
from tokenmill.core.read_ahead import ReadAhead
from tokenmill.core.retries import (
    ObjectChanged,
    in_background,
    is_missing,
    retried,
    side_by_side,
    status_of,
)
from tokenmill.core.stores import filesystem as filesystem
from tokenmill.core.stores import is_s3, s3_request
from tokenmill.core.stores import is_url as is_url

_Result = TypeVar("_Result")
_FEW_FOLDERS = 16  # More are listed together with all else that starts as they do.
_hub_commits: dict[tuple[str, ...], str | None] = {}
_hub_lock = threading.Lock()


class Stat(NamedTuple):
    size: int | None  # A web server need not say.
    version: str  # The ETag, or what the store has in its place.


def absolute(path: StrPath) -> str:
    """A name that means the same from any working folder."""
    return os.fspath(path) if is_url(path) else os.path.abspath(path)


def exists(path: str) -> bool:
    """For a URL, whether an object has that name; else whether anything local has."""
    return stat(path) is not None if is_url(path) else os.path.lexists(path)


def existing(paths: list[str]) -> list[str]:
    """Those of `paths` that exist. Objects are asked for side by side."""
    found = side_by_side(exists, paths, 8) if any(map(is_url, paths)) else map(exists, paths)
    return list(compress(paths, found))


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


def _unless_missing(request: Callable[[], _Result]) -> _Result | None:
    try:
        return request()
    except StorageError as error:
        if is_missing(error.__cause__):
            return None
        raise


def _stat(info: dict[str, Any]) -> Stat:
    names = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "created")
    version = next((info[name] for name in names if info.get(name)), "")
    size = next((info[name] for name in ("size", "Size", "ContentLength") if name in info), None)
    return Stat(None if size is None else int(size), str(version).strip('"'))


def stat(url: str) -> Stat | None:
    """None if no object has this name. (A folder is none.)"""
    return _stat_in(*filesystem(url), url)


def _stat_in(fs: Any, path: str, url: str) -> Stat | None:
    if is_s3(url):
        if url.endswith("/") or not fs.split_path(path)[1]:
            return None
        return _unless_missing(lambda: _stat(s3_request(url, "head_object")))
    info = _unless_missing(lambda: retried(url, lambda: fs.info(path)))
    return _stat(info) if info and info["type"] == "file" else None


def require_object(url: str) -> Stat:
    if (found := stat(url)) is None:
        raise StorageError(f"{url}: no such object or bucket. Check the URL.")
    return found


def require_folder(url: str) -> None:
    """Fail if an object store has no such bucket. Other file systems make folders as needed."""
    filesystem(url)
    if is_s3(url):
        s3_request(url, "list_objects_v2", MaxKeys=1)


def listing(folder: str, *, deep: bool = False, matching: str = "*") -> dict[str, Stat]:
    """The objects in `folder` by their names in it; if `deep`, at any depth.

    The first part of each name fits the glob `matching`. S3 is asked for no more than that needs.
    """
    lister = _s3_listing if is_s3(folder) else _other_listing
    found = _unless_missing(lambda: dict(lister(folder, deep, matching))) or {}
    return {
        name: each
        for name, each in found.items()
        if name and name[-1] != "/" and fnmatch.fnmatchcase(name.partition("/")[0], matching)
    }


def _other_listing(folder: str, deep: bool, matching: str) -> Iterator[tuple[str, Stat]]:
    fs, path = filesystem(folder)
    path = path.rstrip("/") + "/"
    for info in retried(
        folder,
        lambda: list(fs.find(path, detail=True).values()) if deep else fs.ls(path, detail=True),
    ):
        if info["type"] == "file" and info["name"].startswith(path):
            yield info["name"][len(path) :], _stat(info)


def _s3_listing(folder: str, deep: bool, matching: str) -> Iterator[tuple[str, Stat]]:
    fs, path = filesystem(folder)
    bucket, key, _ = fs.split_path(path)
    base = key.rstrip("/") + "/" if key else ""

    def listed(start: str, **options: str) -> tuple[list[tuple[str, Stat]], list[str]]:
        """The objects and the folders whose names begin with `start`, from all pages."""
        objects, folders = [], []
        while True:
            page = s3_request(f"s3://{bucket}", "list_objects_v2", Prefix=base + start, **options)
            objects += [(x["Key"][len(base) :], _stat(x)) for x in page.get("Contents", ())]
            folders += [x["Prefix"][len(base) : -1] for x in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                return objects, folders
            options["ContinuationToken"] = page["NextContinuationToken"]

    start = re.split(r"[*?[]", matching)[0]
    if not deep or matching != f"{start}*":
        objects, folders = listed(start, Delimiter="/")
        folders = [name for name in folders if deep and fnmatch.fnmatchcase(name, matching)]
        if len(folders) <= _FEW_FOLDERS:
            yield from objects
            for name in folders:
                yield from listed(f"{name}/")[0]
            return
    yield from listed(start)[0]


def read(
    url: str, start: int | None = None, stop: int | None = None, found: Stat | None = None
) -> bytes:
    """The object, or a range that lies within it. With `found`, only if it is still that one."""
    return _read(*filesystem(url), url, found, start, stop)


def _read(
    fs: Any, path: str, url: str, found: Stat | None, start: int | None, stop: int | None
) -> bytes:
    if start is not None and start == stop:  # HTTP has no empty range.
        return b""
    try:
        if is_s3(url):
            options = {} if stop is None else {"Range": f"bytes={start or 0}-{stop - 1}"}
            if found and found.version:
                options["IfMatch"] = f'"{found.version}"'
            answer = s3_request(url, "get_object", **options)
            content: bytes = answer["Body"]
            same = found is None or _stat(answer).version == found.version
        else:
            # A buffered file system would fetch 5 MiB more than it is asked for, and drop them.
            exact = {} if fs.async_impl else {"cache_type": "none"}
            content = retried(url, lambda: fs.cat_file(path, start=start, end=stop, **exact))
            same = found is None or _stat_in(fs, path, url) == found
    except StorageError as error:
        if found is None or not (status_of(error) in (412, 416) or is_missing(error.__cause__)):
            raise
        same = False
    if not same or (found and stop is not None and len(content) != stop - (start or 0)):
        raise ObjectChanged(f"{url} changed while it was read. Run this again.")
    return content


def read_if_present(url: str) -> bytes | None:
    if is_s3(url):
        return _unless_missing(lambda: read(url))
    return read(url) if stat(url) else None


def write(url: str, content: bytes) -> None:
    if is_s3(url):
        s3_request(url, "put_object", Body=content)
    else:
        fs, path = filesystem(url)
        _make_parent(url)
        retried(url, lambda: fs.pipe_file(path, content))


def replace(url: str, old: bytes | None, new: bytes) -> bool:
    """Write `new`, unless the object no longer holds `old`, where None stands for no object.

    On S3, only one of two writers succeeds. Where a store has no conditional writes, a check
    comes just before the write.
    """
    if is_s3(url):
        answer = None if old is None else _unless_missing(lambda: s3_request(url, "get_object"))
        if (content := answer and answer["Body"]) != old:
            return bool(content == new)
        condition = {"IfMatch": answer["ETag"]} if answer else {"IfNoneMatch": "*"}
        try:
            s3_request(url, "put_object", Body=new, **condition)  # A 409 is retried, as S3 asks.
            return True
        except StorageError as error:
            if status_of(error) in (404, 412):
                return read_if_present(url) == new  # A try whose answer was lost may have written.
            too_old = type(error.__cause__).__name__ == "ParamValidationError"  # botocore is.
            if status_of(error) != 501 and not too_old:
                raise
    if (content := read_if_present(url)) != old:
        return content == new
    write(url, new)
    return True


def upload(file: StrPath, url: str, progress: Path | None = None) -> None:
    """Send the bytes that `file` has now: it may grow meanwhile. See `upload_in_parts`."""
    from tokenmill.core import uploads

    with storage_errors(file), open(file, "rb") as opened:
        size = os.fstat(opened.fileno()).st_size
        if size <= uploads.PART_BYTES:
            write(url, opened.read(size))
        elif is_s3(url):
            uploads.upload_in_parts(opened.fileno(), size, url, progress)
        else:
            fs, path = filesystem(url)
            _make_parent(url)
            retried(url, lambda: fs.put_file(os.fspath(file), path))


def _make_parent(url: str) -> None:
    fs, path = filesystem(url)
    if not fs.async_impl:  # Object stores have no folders, and would make a bucket.
        retried(url, lambda: fs.makedirs(os.path.dirname(path), exist_ok=True))


def remove(url: str) -> None:
    fs, path = filesystem(url)
    _unless_missing(lambda: retried(url, lambda: fs.rm_file(path)))


def open_file(path: str, found: Stat | None = None) -> IO[bytes]:
    """A local file, or an object. Reading that fails if it is replaced, or is not as `found`."""
    if not is_url(path):
        return open(path, "rb")
    found = found or require_object(path)
    fs, inner = filesystem(path)
    if found.size is None or (path.startswith("http") and not _serves_ranges(path, found.size)):
        return _downloaded(path, found)
    if path.startswith("hf://"):
        with _hub_lock:  # One thread asks, and the others find its answers cached.
            inner = _at_one_commit(path, found)
    return cast(IO[bytes], ReadAhead(found.size, partial(_read, fs, inner, path, found)))


def open_early(url: str, found: Stat, *, only_ends: bool) -> Future[IO[bytes]]:
    """`open_file` in the background, with its first bytes on their way."""

    def opened() -> IO[bytes]:
        if isinstance(file := open_file(url, found), ReadAhead):
            file.begin(only_ends=only_ends)
        return file

    return in_background(opened)


def open_if_present(path: str) -> IO[bytes] | None:
    if is_url(path):
        return open_file(path, found) if (found := stat(path)) else None
    with storage_errors(path):
        return open(path, "rb") if os.path.isfile(path) else None


def will_read(file: IO[bytes], ranges: Iterable[tuple[int, int]]) -> None:
    """Tell an open object which bytes to fetch ahead. For a local file, `ranges` is not used."""
    if isinstance(file, ReadAhead):
        file.expect(ranges)


def _serves_ranges(url: str, size: int) -> bool:
    """A web server may answer a request for a range with the whole file."""
    from fsspec.asyn import sync

    fs, path = filesystem(url)
    headers = {**fs.kwargs.get("headers", {}), "Range": "bytes=0-0"}

    async def ask() -> bool:
        session = await fs.set_session()
        async with session.get(fs.encode_url(path), **fs.kwargs | {"headers": headers}) as answer:
            answer.raise_for_status()
            return bool(answer.status == 206)

    return size > 1 and retried(url, lambda: sync(fs.loop, ask))


def _downloaded(url: str, found: Stat) -> IO[bytes]:
    """A temporary copy, for what cannot be read by ranges."""
    fs, path = filesystem(url)
    with storage_errors(tempfile.gettempdir()), ExitStack() as held:
        copy = held.enter_context(tempfile.TemporaryFile())

        def download() -> None:
            copy.seek(0)
            copy.truncate()
            with fs.open(path, "rb", block_size=0) as stream:
                while chunk := stream.read(1 << 20):
                    copy.write(chunk)

        retried(url, download)
        if found.size not in (None, copy.tell()) or stat(url) != found:
            raise ObjectChanged(f"{url} changed while it was read. Run this again.")
        copy.seek(0)
        held.pop_all()
        return copy


def _at_one_commit(url: str, found: Stat) -> str:
    """The file's path at the commit that its branch has now, which no later push changes."""
    from huggingface_hub import HfApi

    fs, path = filesystem(url)
    file = retried(url, lambda: fs.resolve_path(path))
    if not hasattr(file, "repo_id"):  # A bucket has no commits.
        return path
    repo = {"repo_id": file.repo_id, "repo_type": file.repo_type, "revision": file.revision}
    key = fs.endpoint, file.repo_id, file.repo_type, file.revision
    # The commit is remembered, since the hub limits requests and a repo has many files.
    for ask in (key not in _hub_commits, True):
        if ask:
            api = HfApi(endpoint=fs.endpoint, token=fs.token)
            _hub_commits[key] = retried(url, partial(api.repo_info, **repo)).sha
        if (commit := _hub_commits[key]) is None:
            return path
        pinned = f"{file.repo_type}s/{file.repo_id}@{commit}/{file.path_in_repo}"
        if _stat_in(fs, pinned := pinned.removeprefix("models/"), url) == found:
            return pinned
    fs.invalidate_cache()
    raise ObjectChanged(f"{url} changed while it was read. Run this again.")
