"""Runs a kernel from its saved machine code, which another process makes at its first use.

numba takes up to a second to load, even with its own cache, and a build of 100 MB takes less.
llvmlite, which numba runs on, loads the same code in 35 ms. The price is that such a kernel
cannot allocate or raise, and returns one integer.
"""

from __future__ import annotations

import ctypes
import importlib.util
import os
import pickle
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tokenmill.core.errors import TokenmillError
from tokenmill.core.remote import cache_folder

ENTRY = "tokenmill_entry"
_CALL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)  # ctypes releases the GIL.
_START = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__}_compiler as c; c.serve()"
_lock = threading.Lock()  # LLVM's context serves one thread at a time.


class _Loaded(NamedTuple):
    entry: Callable[[bytes], int]
    pack: Callable[..., bytes]  # The arguments' words, as the entry reads them.
    engine: object  # Its memory holds the entry.


class NativeKernel:
    """The function `name` of `module`, which is imported only to compile it.

    Arguments are C-contiguous arrays, Python numbers, and named tuples of those. The code is
    compiled again when a file of the module's package changes, so it may call nothing outside
    that package but the modules `core.native_*`.
    """

    def __init__(self, module: str, name: str) -> None:
        self._module, self._name = module, name
        self._loaded: dict[tuple[Any, ...], _Loaded] = {}

    def __call__(self, *arguments: Any) -> int:
        words: list[int] = []
        kinds: list[Any] = []
        _flatten(arguments, words, kinds)
        if (loaded := self._loaded.get(signature := tuple(kinds))) is None:
            with _lock:
                if signature not in self._loaded:
                    self._loaded[signature] = _load(self._code(arguments, signature), len(words))
                loaded = self._loaded[signature]
        return loaded.entry(loaded.pack(*words))

    def _code(self, arguments: tuple[Any, ...], signature: tuple[Any, ...]) -> bytes:
        spec = importlib.util.find_spec(self._module)
        assert spec is not None and spec.origin is not None
        source = Path(spec.origin)
        variant = xxhash.xxh3_64_hexdigest(
            repr((signature, _processor(), object.__basicsize__)).encode()
        )
        name = f"{source.stem}.{self._name}-{variant}.bin"
        own = Path("kernels", xxhash.xxh3_64_hexdigest(os.fsencode(source.parent)), name)
        paths = [source.parent / "__pycache__" / name, cache_folder() / own]
        if chosen := os.environ.get("NUMBA_CACHE_DIR"):
            paths.insert(0, chosen / own)
        sources = _sources_hash(source.parent)
        for path in paths:
            with suppress(OSError):
                saved = path.read_bytes()
                if saved[:16] == xxhash.xxh3_128_digest(sources + saved[16:]):
                    return saved[16:]
        code = _compiler.machine_code(self._module, self._name, arguments)
        for path in paths:
            with suppress(OSError):  # A file that is cut short or mixed up fails its checksum.
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(xxhash.xxh3_128_digest(sources + code) + code)
                break
        return code


class _CompilerProcess:
    """Keeps numba's 200 MB, and its hold on the GIL, out of this process. It ends when idle."""

    def __init__(self) -> None:
        self._process: Any = None

    def machine_code(self, module: str, name: str, arguments: tuple[Any, ...]) -> bytes:
        from subprocess import DEVNULL, PIPE, Popen

        request = pickle.dumps((module, name, _emptied(arguments)))
        for _ in range(2):  # It may have ended since the last request.
            if self._process is None:
                env = {
                    key: value for key, value in os.environ.items() if key != "NUMBA_DISABLE_JIT"
                }
                # Without `site`, nothing that a machine runs at start-up prints among the answers.
                command = [sys.executable, "-S", "-c", _START, *map(str, sys.path)]
                self._process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=env)
            process, self._process = self._process, None  # An interrupt leaves no stale answer.
            try:
                process.stdin.write(request)
                process.stdin.flush()
                code, failure = pickle.load(process.stdout)
            except (OSError, EOFError, pickle.UnpicklingError):
                with suppress(OSError), process:
                    continue
            else:
                self._process = process
                assert not failure, failure
                return code
        raise TokenmillError(
            f"The process that compiles {module}.{name} ended with status {process.returncode}. "
            "Check that there is memory for it, and that `import numba` works."
        )


def _emptied(value: Any) -> Any:
    """Of the same type, without the data."""
    if isinstance(value, np.ndarray):
        return np.empty((0,) * value.ndim, value.dtype)
    if isinstance(value, tuple):
        parts = map(_emptied, value)
        return value._make(parts) if hasattr(value, "_make") else tuple(parts)
    return value


def _flatten(values: tuple[Any, ...], words: list[int], kinds: list[Any]) -> None:
    """In the order that the compiled entry reads. An array goes as the address of its object."""
    for value in values:
        kind = type(value)
        if kind is int or kind is bool:
            words.append(value)
        elif isinstance(value, np.ndarray):
            assert value.flags.c_contiguous
            words.append(id(value))
            kinds.append(value.ndim)
            kind = value.dtype
        elif isinstance(value, tuple):
            _flatten(value, words, kinds)
        elif isinstance(value, float):
            words += struct.unpack("q", struct.pack("d", value))
            kind = float
        else:
            words.append(value)
            kind = int
        kinds.append(kind)


@cache
def _sources_hash(package: Path) -> bytes:
    files = [*sorted(package.glob("*.py")), *sorted(Path(__file__).parent.glob("native*.py"))]
    return xxhash.xxh3_128_digest(b"".join(file.read_bytes() for file in files))


@cache
def _processor() -> tuple[str, str, str]:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = ""
    with suppress(RuntimeError):  # Some systems do not list them.
        features = binding.get_host_cpu_features().flatten()
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


def target_machine() -> Any:
    from llvmlite import binding

    triple, name, features = _processor()
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(name, features, opt=3, jit=True)


def _load(code: bytes, words: int) -> _Loaded:
    from llvmlite import binding

    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    entry = _CALL(engine.get_function_address(ENTRY))
    return _Loaded(entry, struct.Struct(f"{words}q").pack, engine)


def _start_afresh() -> None:
    global _lock, _compiler
    _lock, _compiler = threading.Lock(), _CompilerProcess()


_compiler = _CompilerProcess()
os.register_at_fork(after_in_child=_start_afresh)
