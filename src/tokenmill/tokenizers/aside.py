"""The `tokenizers` library in a process of its own, for a build that has few texts to ask about.

Loading a tokenizer holds the GIL for 0.1 to 0.2 s, and so does making the engine's tables. In two
processes they overlap. The other process imports this module, so it must stay free of NumPy.
"""

from __future__ import annotations

import json
import sys
import threading
from contextlib import suppress
from typing import IO, Any

_START = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as aside; aside.serve()"


def load_reference(content: bytes) -> Any:
    """The library's tokenizer for a `tokenizer.json`, set to give the same whole ids every time."""
    import tokenizers

    reference = tokenizers.Tokenizer.from_buffer(content)
    reference.no_truncation()
    reference.no_padding()
    if getattr(reference.model, "dropout", None):
        reference.model.dropout = None
    return reference


def _send(stream: IO[bytes], message: bytes) -> None:
    stream.write(len(message).to_bytes(8, "little") + message)
    stream.flush()


def _receive(stream: IO[bytes]) -> bytes:
    """Empty once the other side is gone."""
    return stream.read(int.from_bytes(stream.read(8), "little"))


def serve() -> None:
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    reference = load_reference(_receive(requests))
    while request := _receive(requests):
        texts = json.loads(request)
        rows = [reference.encode(text, add_special_tokens=False).ids for text in texts]
        _send(answers, json.dumps(rows).encode())


class ReferenceAside:
    """The process ends with `close`, or with this one, which holds the other end of its input."""

    def __init__(self, content: bytes) -> None:
        from subprocess import DEVNULL, PIPE, Popen

        # Without `site`, nothing that a machine runs at start-up can print among the answers.
        command = [sys.executable, "-S", "-c", _START, *map(str, sys.path)]
        self._process: Any = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
        self._lock = threading.Lock()
        self._loading = threading.Thread(target=self._load, args=[content], daemon=True)
        self._loading.start()

    def _load(self, content: bytes) -> None:
        with suppress(OSError):
            _send(self._process.stdin, content)

    def encode(self, texts: list[str]) -> list[list[int]] | None:
        """None if the process has died. The caller's own reference then answers, or says why."""
        self._loading.join()
        with self._lock, suppress(OSError, ValueError):
            _send(self._process.stdin, json.dumps(texts).encode())
            return json.loads(_receive(self._process.stdout))
        return None

    def close(self) -> None:
        self._process.terminate()  # Not SIGKILL, for the reason in `tables.pool`.
        self._loading.join()
        with self._lock, suppress(OSError), self._process:
            pass
