"""Requests to a store: repeated for a bounded time, and made side by side."""

from __future__ import annotations

import errno
import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import TypeVar

from tokenmill.core.errors import ConfigError, StorageError, TokenmillError
from tokenmill.core.files import explain

_log = logging.getLogger(__name__)
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_QUIET_FAILURES = 3  # A store in good health fails a request now and then.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 5
_quiet_until = 0.0


class ObjectChanged(StorageError):
    """Another program has replaced or removed an object that this one relied on."""


def setting(name: str, default: float) -> float:
    """A number from the environment."""
    text = os.environ.get(name) or default
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ConfigError(f"{name} is {text!r}. Set it to a number of 0 or more, or unset it.")


def retried(url: str, request: Callable[[], _Result]) -> _Result:
    """The result of `request`, which is repeated while the store at `url` may yet recover.

    Give it one request: work that takes many would seldom get through without any failure.
    """
    patience, pause = setting("TOKENMILL_RETRY_SECONDS", 60), _FIRST_PAUSE_SECONDS
    failures, deadline = 0, math.inf
    while True:
        try:
            return request()
        except TokenmillError:
            raise
        except Exception as error:  # Each store's library has exceptions of its own.
            if cause := _lasting(error):
                raise StorageError(f"{url}: {cause}") from error
            failures, deadline = failures + 1, min(deadline, time.monotonic() + patience)
            if (left := deadline - time.monotonic()) <= 0:
                raise StorageError(
                    f"{url}: the store still fails after {patience:g} s of retries "
                    f"({_plain(error)}). Check the server and AWS_ENDPOINT_URL, or raise "
                    "TOKENMILL_RETRY_SECONDS, then run this again."
                ) from error
            if failures == _QUIET_FAILURES and _is_news():
                _log.warning("%s: %s. Trying again for %g s.", url, _plain(error), patience)
            # Ranks that failed together should not come back together, however they are seeded.
            jitter = 0.5 + os.urandom(1)[0] / 512
            time.sleep(min(pause * jitter, left))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _is_news() -> bool:
    """When a store goes down, dozens of requests fail together. One warning speaks for all."""
    global _quiet_until
    if time.monotonic() < _quiet_until:
        return False
    _quiet_until = time.monotonic() + _LONGEST_PAUSE_SECONDS
    return True


def status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind an error of botocore, aiohttp or the hub's client."""
    while error is not None:
        response = getattr(error, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if status := getattr(response, "status_code", None) or getattr(error, "status", None):
            return int(status)
        error = error.__cause__
    return None


def is_missing(error: BaseException | None) -> bool:
    """fsspec reports any failure to reach a web server as a missing file, so its cause counts."""
    if not isinstance(error, FileNotFoundError):
        return False
    if (status := status_of(error)) is not None:
        return status in (404, 410)
    kind = type(error.__cause__)
    unreached = kind.__name__ == "TimeoutError" or kind.__module__.startswith("aiohttp")
    return not unreached or isinstance(error.__cause__, ValueError)


def _lasting(error: Exception) -> str | None:
    """The cause and the fix, if another try cannot help."""
    status = status_of(error)
    if is_missing(error):
        return "no such object or bucket. Check the URL."
    if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
        return (
            "access is denied, or there are no keys. Check AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and the permissions."
        )
    if status in (401, 403):
        return "access is denied. Check the URL, and your keys or token for that server."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EFBIG):  # At file://.
        return explain(OSError(error.errno, error.strerror))
    if "RequestTimeout" in str(getattr(error.__cause__, "response", "")):  # Its status is 400.
        return None
    if (
        status in (301, 400, 404, 405, 412, 416, 501)
        or getattr(error, "errno", None) in (errno.EISDIR, errno.ENOTDIR)
        or isinstance(error, ValueError | TypeError | NotImplementedError)
        or type(error).__name__ in ("ParamValidationError", "ProfileNotFound", "FileExpired")
    ):
        return f"{_plain(error)}. Check the URL and the store's settings."
    return None


def _plain(error: BaseException) -> str:
    if isinstance(error, FileNotFoundError) and error.__cause__:
        error = error.__cause__
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        if secret := os.environ.get(name):
            text = text.replace(secret, f"${name}")
    return re.sub(r"://[^/\s]*@", "://", text)


def in_background(call: Callable[[], _Result]) -> Future[_Result]:
    """On a daemon thread, so that a dead store holds up neither an error nor Ctrl-C."""
    future: Future[_Result] = Future()

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="tokenmill-request", daemon=True).start()
    return future


def side_by_side(
    call: Callable[[_Item], _Result], items: Iterable[_Item], width: int
) -> list[_Result]:
    """The result for each item, from `width` calls at a time. After an error, none is begun."""
    futures: list[Future[_Result]] = []
    running: set[Future[_Result]] = set()
    for item in items:
        if len(running) == width:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            if any(each.exception() for each in done):
                break
        futures.append(in_background(partial(call, item)))
        running.add(futures[-1])
    wait(running)  # A write that is still under way could undo what the caller does next.
    return [each.result() for each in futures]
