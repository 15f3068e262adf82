"""Runs a real command in child processes, logs its file operations, and strikes at one of them."""

import itertools
import multiprocessing
import os
import re
import resource
import runpy
import signal
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import disks

_HANG_SECONDS = 600
_CHANGES = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.truncate"}
# A training run is forked from a server that has these loaded, which saves it five seconds.
_PRELOADED = ["torch", "torch._dynamo", "torch.distributed.fsdp", "safetensors.torch", "numba"]


class Fault(Exception):
    """The product did something that it promises not to do."""


@dataclass(frozen=True)
class Command:
    arguments: list[str]
    disk: Path  # Holds all that the command writes.
    ranks: int = 1
    forked: bool = False
    constants: tuple[tuple[str, object], ...] = ()  # Dotted names in tokenmill, and other values.
    variables: tuple[tuple[str, str], ...] = ()  # Of the environment.


@dataclass(frozen=True)
class Strike:
    """Comes just before the `number`-th of a rank's file operations that match `pattern`."""

    action: str  # "kill", "fill" or "fill inodes".
    pattern: str
    number: int
    rank: int = 0


@dataclass(frozen=True)
class Ambush:
    """A kill from outside, `delay_seconds` after `ready` is first true."""

    ready: Callable[[], bool]
    delay_seconds: float
    rank: int = 0


@dataclass(frozen=True)
class Ended:
    """Each field has an item for each rank."""

    codes: list[int]
    outputs: list[str]
    operations: list[list[str]]

    @property
    def killed(self) -> bool:
        return -signal.SIGKILL in self.codes

    def __str__(self) -> str:
        return f"exit codes {self.codes}:\n" + "\n".join(text[-3000:] for text in self.outputs)


def run(
    command: Command, blow: Strike | Ambush | None = None, file_limit: int | None = None
) -> Ended:
    context = multiprocessing.get_context("forkserver" if command.forked else "spawn")
    multiprocessing.set_forkserver_preload(_PRELOADED)
    logs = [command.disk.with_name(f"rank-{rank}") for rank in range(command.ranks)]
    children = []
    for rank, (log, variables) in enumerate(zip(logs, _environments(command.ranks), strict=True)):
        for end in (".output", ".operations"):
            log.with_suffix(end).write_text("")
        strike = blow if isinstance(blow, Strike) and blow.rank == rank else None
        arguments = (command, log, variables, strike, file_limit)
        children.append(context.Process(target=_child, args=arguments))
    deadline = time.monotonic() + _HANG_SECONDS
    try:
        for child in children:
            child.start()
        if isinstance(blow, Ambush):
            victim = children[blow.rank]
            while victim.is_alive() and not blow.ready() and time.monotonic() < deadline:
                victim.join(0.004)
            victim.join(blow.delay_seconds)
            victim.kill()
        for child in children:
            child.join(max(deadline - time.monotonic(), 0))
        if any(child.is_alive() for child in children):
            raise Fault(f"it did not end within {_HANG_SECONDS} s")
    finally:
        for child in filter(lambda child: child.is_alive(), children):
            child.kill()
            child.join()
    return Ended(
        [child.exitcode for child in children],
        [log.with_suffix(".output").read_text(errors="replace") for log in logs],
        [log.with_suffix(".operations").read_text().splitlines() for log in logs],
    )


def _environments(ranks: int) -> list[dict[str, str]]:
    if ranks == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    shared["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    return [{**shared, "WORLD_SIZE": str(ranks), "RANK": str(rank)} for rank in range(ranks)]


def _child(command, log, variables, strike, file_limit) -> None:
    output = os.open(log.with_suffix(".output"), os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(variables | dict(command.variables))
    for name, value in command.constants:
        mock.patch(name, value).start()
    if file_limit is None:
        _watch(command.disk, log.with_suffix(".operations"), strike)
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    sys.argv = ["tokenmill", *command.arguments]
    runpy.run_module("tokenmill", run_name="__main__")


def _watch(disk: Path, log: Path, strike: Strike | None) -> None:
    """Log each fsync, and each making, renaming or removal of a file, before it happens."""
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    matches, fsync = itertools.count(1), os.fsync
    opened = None  # The latest path, for the operations that name only a descriptor.
    struck = False

    def note(line: str) -> None:
        nonlocal struck
        if struck:
            return
        os.write(descriptor, f"{line}\n".encode())
        if strike and re.search(strike.pattern, line) and next(matches) == strike.number:
            struck = True
            if strike.action == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            disks.fill(disk, inodes=strike.action == "fill inodes")

    def audit(event: str, arguments: tuple) -> None:
        nonlocal opened
        if event != "open" and event not in _CHANGES:
            return
        paths = [str(x) for x in arguments[:2] if str(x).startswith(str(disk))]
        if event == "open" and paths:
            opened = paths[0]
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                note(f"write {paths[0]}")
        elif paths:
            note(" ".join([event.removeprefix("os."), *paths]))
        elif event in ("os.remove", "os.rmdir") and arguments[1] >= 0:  # Within `rmtree`.
            note(f"remove {arguments[0]} under {opened}")

    def noted_fsync(file) -> None:
        note(f"fsync after {opened}")
        fsync(file)

    sys.addaudithook(audit)
    os.fsync = noted_fsync
