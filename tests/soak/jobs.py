"""What the two kinds of job share: their text, their folders, and the comparison of results."""

import gzip
import json
import os
import random
import shutil
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

import processes
import xxhash
from processes import Command, Ended, Fault

_SYLLABLES = ["mill", "gra", "in", "wa", "ter", "sto", "ne", "é", "磨", "坊", "ру", "7", "th", "e"]


def write_records(path: Path, draw: random.Random, size_bytes: int, bad: bool = False) -> Path:
    """JSON Lines with a `text` and a `title`, some of them empty. A `.gz` path gives gzip."""
    words = ["".join(draw.choices(_SYLLABLES, k=draw.randint(1, 4))) for _ in range(500)]

    def text(sentences: int) -> str:
        return " ".join(" ".join(draw.choices(words, k=9)) + "." for _ in range(sentences))

    records = [{"text": text(draw.randrange(12)), "title": text(1)} for _ in range(500)]
    lines = [json.dumps(record, ensure_ascii=False).encode() + b"\n" for record in records]
    count = size_bytes * len(lines) // sum(map(len, lines))
    content = b"".join(draw.choices(lines + [b'{"text": 7}\n'] * bad, k=count))
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)
    return path


def digests(folder: Path) -> dict[str, str]:
    """All that `folder` holds, by relative path."""

    def digest(path: Path) -> str:
        if path.is_symlink():
            return f"a link to {os.readlink(path)}"
        return "a folder" if path.is_dir() else xxhash.xxh3_64_hexdigest(path.read_bytes())

    return {str(path.relative_to(folder)): digest(path) for path in folder.rglob("*")}


def file_sizes(folder: Path) -> list[int]:
    """Safe while a command changes the folder."""
    sizes = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                sizes.append(os.lstat(os.path.join(parent, name)).st_size)
    return sizes


def require_equal(found: dict, wanted: dict, what: str) -> None:
    odd = sorted(key for key in {*found, *wanted} if found.get(key) != wanted.get(key))
    if odd:
        shown = (f"{key}: {found.get(key)}, not {wanted.get(key)}" for key in odd[:6])
        raise Fault("\n  ".join([f"{what} differs in {len(odd)} places:", *shown]))


def succeed(command: Command) -> Ended:
    if any((ended := processes.run(command)).codes):
        raise Fault(f"it failed with {ended}")
    return ended


class Job(ABC):
    """One command, what it starts from, and what an unbroken run of it leaves."""

    command: Command
    commits: str  # A pattern for the file operations of its saves or its swap.
    unbroken: Ended
    wanted: dict

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.start, self.disk = folder / "start", folder / "disk"
        self.out = self.disk / "out"
        self.start.mkdir(parents=True)
        self.disk.mkdir()

    def reset(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)
        shutil.copytree(self.start, self.out)

    def run_unbroken(self) -> None:
        self.reset()
        self.unbroken = succeed(self.command)
        self.wanted, self.sizes = self.result(), file_sizes(self.out)

    def check_end(self) -> None:
        require_equal(self.result(), self.wanted, "the result")

    @abstractmethod
    def result(self) -> dict:
        """All in the output folder that must not depend on what happened on the way."""

    @abstractmethod
    def progress(self) -> float:
        """The share of the work that the disk shows, at any moment."""

    @abstractmethod
    def place(self, operations: list[str], exact: bool) -> str:
        """Where a kill landed that came after `operations`, or if `exact` at the last of them."""

    @abstractmethod
    def check_remains(self) -> None:
        """Raise unless whatever opens after a kill or a failure is whole."""
