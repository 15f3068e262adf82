"""Checks, before any work, that each node has tokenmill and sees the inputs and the output."""

from __future__ import annotations

import os
import pickle
import uuid
from collections.abc import Callable

from tokenmill import __version__
from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, TokenmillError
from tokenmill.jobs.connection import Cluster
from tokenmill.jobs.storage import Storage
from tokenmill.readers.records import Input

_SHARE = "Put it on a file system that every node mounts at this path, or at an s3:// URL."


def check_nodes(
    cluster: Cluster, stamped: list[tuple[Input, str | None]], storage: Storage, folder: str
) -> None:
    for node, version in cluster.on_each_node(_version_task()).items():
        if version != __version__:
            found = f"tokenmill {version}" if version else "no tokenmill"
            raise ConfigError(
                f"The Ray node {node} has {found}. Install tokenmill {__version__} on every node."
            )
    probe, content = f"{folder}/mark", uuid.uuid4().bytes
    storage.write(probe, [content])
    # One object stands for its folder: a request for each from every node could take hours.
    samples = {
        os.path.dirname(source.path) if remote.is_url(source.path) else source.path: (source, stamp)
        for source, stamp in stamped
    }
    inputs = cluster.share(list(samples.values()))
    for node, problem in cluster.on_each_node(_problem, inputs, storage, probe, content).items():
        if problem:
            raise ConfigError(f"The Ray node {node} {problem}")


def _version_task() -> Callable[[], str | None]:
    def version() -> str | None:  # Nested, so that it travels whole to a node without tokenmill.
        try:
            return str(__import__("tokenmill").__version__)
        except ImportError:
            return None

    return version


def _problem(inputs: bytes, storage: Storage, probe: str, content: bytes) -> str | None:
    for source, stamp in pickle.loads(inputs):
        try:
            if source.stamp() != stamp:
                return f"has another file in the place of the input {source.path}. {_SHARE}"
        except TokenmillError as error:
            return f"cannot see the input {source.path} ({error}) {_SHARE}"
    try:
        cause = "" if storage.read(probe) == content else "It has another folder there."
        storage.write(f"{probe}-answer", [content])
    except TokenmillError as error:
        cause = str(error)
    return f"cannot use the output's folder ({cause}) {_SHARE}" if cause else None
