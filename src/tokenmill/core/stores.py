"""From a URL to its store: the fsspec file system, and single requests to S3.

Keys come from the environment or the store's own config files, never from a URL, because URLs
are written into manifests and logs.
"""

from __future__ import annotations

import os
import re
from typing import Any

from tokenmill.core.errors import ConfigError, import_extra
from tokenmill.core.retries import retried

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_KEYS = re.compile(
    r"://[^/]*@|://[^/:]*:(?!\d*(/|$))[^@]*@|[?&][\w-]*(key|secret|sig|token|credential)[\w-]*=",
    re.IGNORECASE,
)
_AZURE_CONTAINER = re.compile(r"\A((?:abfss?|wasbs?|az)://)[a-z0-9$-]{3,63}@")  # No user's name.
_filesystems: dict[tuple[Any, ...], Any] = {}


def is_url(path: object) -> bool:
    """Whether `path` is a URL. One that holds keys is refused, and not repeated."""
    if not isinstance(path, str) or not (scheme := _URL.match(path)):
        return False
    if _KEYS.search(_AZURE_CONTAINER.sub(r"\1", path)):
        raise ConfigError(
            f"A URL that starts with {scheme[0]} holds a user name or a key, which would end up in "
            "manifests and logs. Take it out, and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY "
            "or fsspec's settings."
        )
    return True


def is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


def filesystem(url: str) -> tuple[Any, str]:
    """This process's fsspec file system for `url`, and the path in it. See `retried`."""
    import fsspec

    if not is_url(url):
        raise ConfigError(f"{url} is not a URL. Write it like s3://bucket/name.")
    if is_s3(url):
        # A client does not survive a fork, and reads the environment only once.
        key = os.getpid(), *sorted(x for x in os.environ.items() if x[0].startswith("AWS_"))
        if key not in _filesystems:
            _filesystems.setdefault(key, _s3(fsspec.config.conf.get("s3", {})))
        return _filesystems[key], _filesystems[key]._strip_protocol(url)
    try:
        fs, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"{url} cannot be opened: {error}. Check its scheme.") from None
    if url.startswith("hf://"):
        # fsspec makes one for each thread, and each would ask the hub's limited API anew.
        fs = _filesystems.setdefault((os.getpid(), fs.endpoint, fs.token), fs)
    return fs, path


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


def s3_request(url: str, name: str, **arguments: Any) -> Any:
    """The answer to one call of S3's API about the object or bucket `url`, with its body read.

    s3fs's own methods make many requests, and one 500 among them would repeat them all.
    """
    from fsspec.asyn import sync

    fs, path = filesystem(url)
    bucket, key, _ = fs.split_path(path)
    arguments |= {"Bucket": bucket, "Key": key} if key else {"Bucket": bucket}

    async def call() -> Any:
        answer = await fs._call_s3(name, fs.req_kw, **arguments)
        if body := answer.get("Body"):
            try:
                answer["Body"] = await body.read()
            finally:
                body.close()
        return answer

    return retried(url, lambda: sync(fs.loop, call))
