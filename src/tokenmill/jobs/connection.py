"""Reaches a Ray cluster or starts an embedded one, and runs tasks on it."""

from __future__ import annotations

import logging
import os
import pickle
import socket
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

from tokenmill.core.errors import ConfigError, TokenmillError, import_extra

Result = TypeVar("Result")
_CONNECT_SECONDS = 10
_ANSWER_SECONDS = 300
_RETRIES = 3
_TASKS_PER_CPU = 4
_EMBEDDED_STORE_BYTES = 256 << 20  # It holds the tokenizer and little else.


@contextmanager
def connect(address: str, workers: int | None) -> Iterator[Cluster]:
    """A connection that the program has made itself is used as it is, and stays open."""
    ray: Any = import_extra("ray", "ray")
    with ExitStack() as held:
        if not ray.is_initialized():
            _switch_off(held, "RAY_USAGE_STATS_ENABLED")
            if address == "local":
                _keep_to_this_machine(held)
                options = {
                    "num_cpus": workers,
                    "include_dashboard": False,
                    "object_store_memory": _EMBEDDED_STORE_BYTES,
                }
            else:
                _knock(address)
                options = {}
            held.callback(ray.shutdown)
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
            except (OSError, RuntimeError, ValueError) as error:
                raise _unreachable(address, error) from None
        yield Cluster(ray, workers)


def _switch_off(held: ExitStack, variable: str) -> None:
    """Set an environment variable to 0 until `held` closes. Ray's processes inherit it."""
    if variable in os.environ:
        held.callback(os.environ.__setitem__, variable, os.environ[variable])
    else:
        held.callback(os.environ.pop, variable, None)
    os.environ[variable] = "0"


def _keep_to_this_machine(held: ExitStack) -> None:
    """Listen on loopback, and ask no outside host anything.

    Ray finds its address by the route to a public name server, and its API server asks the clouds'
    metadata services who hosts it, even with the dashboard and usage statistics off. Ray has no
    option for either, so two of its private names are replaced until `held` closes.
    """
    _switch_off(held, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    try:
        from ray._private import node, ray_constants

        for owner, name, value in (
            (ray_constants, "ENABLE_RAY_CLUSTER", False),
            (node.Node, "start_api_server", lambda *_, **__: None),
        ):
            held.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
    except (AttributeError, ImportError) as error:
        raise ConfigError(
            f"This version of Ray cannot be kept to this machine ({error}). Install Ray 2.61, or "
            "start a cluster yourself and give its address."
        ) from None


def _knock(address: str) -> None:
    """Ray itself would try for many minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or parts.port is None:
            raise ValueError("no host or no port")
    except ValueError:
        raise ConfigError(f"ray_address is {address!r}. Give HOST:PORT, auto or local.") from None
    try:
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise _unreachable(address, error) from None


def _unreachable(address: str, error: Exception) -> TokenmillError:
    return TokenmillError(
        f"Cannot reach Ray at {address} ({error}). Give the address that `ray start --head` "
        "printed, or local."
    )


class Cluster:
    def __init__(self, ray: Any, workers: int | None) -> None:
        self._ray, self._workers = ray, workers
        self._running: set[Any] = set()  # One bound holds for all calls of `in_order`.
        self._remotes: dict[Callable[..., Any], Any] = {}

    def share(self, value: object) -> Any:
        """An argument for tasks, which get it pickled: each node fetches it once."""
        try:
            return self._ray.put(self._ray.cloudpickle.dumps(value))
        except (TypeError, pickle.PicklingError) as error:
            raise ConfigError(
                f"The filter or the tokenizer cannot be sent to Ray's workers ({error}). "
                "Name the filter as MODULE:FUNCTION."
            ) from None

    def on_each_node(self, function: Callable[..., Result], *arguments: Any) -> dict[str, Result]:
        """The result on each node that has CPUs, by a name for messages."""
        affinity = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        remote, tasks = self._ray.remote(num_cpus=0, max_retries=_RETRIES)(function), {}
        for node in self._ray.nodes():
            if node["Alive"] and node["Resources"].get("CPU"):
                here = remote.options(scheduling_strategy=affinity(node["NodeID"], soft=False))
                name = f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})"
                tasks[name] = here.remote(*arguments)
        if not tasks:
            raise TokenmillError("No node of the Ray cluster has a CPU. Start a worker node.")
        return {name: self._result(task, _ANSWER_SECONDS) for name, task in tasks.items()}

    def on_spare_cpus(self, most: int, function: Callable[..., Any], *arguments: Any) -> None:
        """Start up to `most` tasks that nobody waits for, and leave one CPU free."""
        cpus = self._workers or int(self._ray.cluster_resources().get("CPU", 1))
        for _ in range(min(most, cpus - 1)):
            self._submit(function, arguments)

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        result: Result = self._result(self._submit(function, arguments))
        return result

    def in_order(
        self, function: Callable[..., Result], calls: Iterable[tuple[Any, ...]]
    ) -> Generator[Result, None, None]:
        """Like `starmap`, with a bounded number of tasks under way. Closing it ends them.

        One slow task holds up the results behind it, but not the work.
        """
        most = self._workers or _TASKS_PER_CPU * int(self._ray.cluster_resources().get("CPU", 1))
        waiting: deque[Any] = deque()
        try:
            for arguments in calls:
                if len(self._running) >= most:
                    self._running = set(self._ray.wait(list(self._running), fetch_local=False)[1])
                waiting.append(self._submit(function, arguments))
                self._running.add(waiting[-1])
                while waiting and waiting[0] not in self._running:
                    yield self._result(waiting.popleft())
            while waiting:
                result = self._result(waiting[0])
                self._running.discard(waiting.popleft())
                yield result
        finally:
            running = self._running.intersection(waiting)
            self._running -= running
            for task in running:
                self._ray.cancel(task, force=True)
            if running:  # The caller may now remove the folder that they write to.
                self._ray.wait(list(running), num_returns=len(running), timeout=_CONNECT_SECONDS)

    def _submit(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if function not in self._remotes:
            self._remotes[function] = self._ray.remote(num_cpus=1, max_retries=_RETRIES)(function)
        return self._remotes[function].remote(*arguments)

    def _result(self, task: Any, seconds: float | None = None) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(task, timeout=seconds)
        except errors.GetTimeoutError:
            raise TokenmillError(
                f"A Ray node has not answered in {seconds} s. Check the nodes with `ray status`, "
                "and that they reach the inputs, then run this again."
            ) from None
        except errors.RayTaskError as error:
            if isinstance(error.cause, TokenmillError):
                raise error.cause from None
            cause = f"{type(error.cause).__name__}: {error.cause}"
        except errors.RayError as error:
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise TokenmillError(
            f"A Ray worker died of {cause.rstrip('.')}. Remove the cause, then run this again to "
            "continue."
        )
