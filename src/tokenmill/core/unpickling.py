"""Reads other programs' pickles without running their code."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tokenmill.core.errors import DataError
from tokenmill.core.text import excerpt


def unpickle(content: bytes, name: str, allowed: Mapping[str, object] | None = None) -> Any:
    """The plain values in a pickle, in time and memory proportional to its size.

    `allowed` maps each `module.name` that the pickle may mention to what it then gets; nothing is
    imported. The pickle may call those with any arguments, so give stand-ins that check sizes.
    The result may be deep or share its parts: check its shape before walking or printing it.
    """
    try:
        return _ClosedUnpickler(content, allowed or {}).load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        plain = isinstance(error, pickle.UnpicklingError)
        cause = excerpt(str(error), 200) if plain else "it is cut short or malformed"
        raise DataError(
            f"{name} is not a pickle of plain data: {cause}. Copy it again from its source."
        ) from None


def _check_keys(keys: Iterable[object]) -> None:
    """Hashing nested tuples can take for ever, and long integers can be made to collide."""
    for key in keys:
        if not isinstance(key, str | bytes | int | float | None) or (
            isinstance(key, int) and key.bit_length() > 64
        ):
            raise pickle.UnpicklingError("it has a key that is neither text nor a small number")


def _guarded(opcode: bytes, check: Callable[[Any], None]) -> dict[int, Callable[[Any], None]]:
    def load(unpickler: Any) -> None:
        check(unpickler)
        pickle._Unpickler.dispatch[opcode[0]](unpickler)

    return {opcode[0]: load}


def _check_target(unpickler: Any) -> None:
    if any(unpickler.stack[-2] is each for each in unpickler.allowed.values()):
        raise pickle.UnpicklingError("it would change a class or a function")


def _refuse_extension(_: object) -> None:
    raise pickle.UnpicklingError("it refers to a registered extension")


def _load_bytearray(unpickler: Any) -> None:
    """The original allocates the announced size before it reads."""
    unpickler.append(bytearray(unpickler.read(int.from_bytes(unpickler.read(8), "little"))))


class _ClosedUnpickler(pickle._Unpickler):
    """Python's own, since the one in C allocates whatever a length or a memo index announces."""

    dispatch = {  # noqa: RUF012 - the base class declares it.
        **pickle._Unpickler.dispatch,
        **_guarded(pickle.SETITEM, lambda self: _check_keys(self.stack[-2:-1])),
        **_guarded(pickle.SETITEMS, lambda self: _check_keys(self.stack[::2])),
        **_guarded(pickle.DICT, lambda self: _check_keys(self.stack[::2])),
        **_guarded(pickle.ADDITEMS, lambda self: _check_keys(self.stack)),
        **_guarded(pickle.FROZENSET, lambda self: _check_keys(self.stack)),
        **_guarded(pickle.BUILD, _check_target),
        **dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _refuse_extension),
        pickle.BYTEARRAY8[0]: _load_bytearray,
    }

    def __init__(self, content: bytes, allowed: Mapping[str, object]) -> None:
        super().__init__(io.BytesIO(content))
        self.allowed = allowed

    def find_class(self, module: str, name: str) -> Any:
        if (full := f"{module}.{name}") not in self.allowed:
            raise pickle.UnpicklingError(f"it refers to {full}, which could run code")
        return self.allowed[full]
