"""The one batch type."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable
from typing import Any


class NestedMap(dict[str, Any]):
    """A dict whose keys are also attributes: `batch.input_ids is batch["input_ids"]`."""

    __slots__ = ()

    def __init__(self, /, *args: Any, **values: Any) -> None:
        super().__init__(*args, **values)
        if not _known_to_torch:
            _introduce_to_torch()

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise self._missing(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):  # Reading it back would give the method.
            raise AttributeError(f"{name} is a method of NestedMap. Set it as [{name!r}] instead.")
        self[name] = value

    def __delattr__(self, name: str) -> None:
        if name not in self:
            raise self._missing(name)
        del self[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(key for key in self if isinstance(key, str))]

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, so that torch learns the type in the receiving process too.
        return type(self), (), None, None, iter(self.items())

    def copy(self) -> NestedMap:
        """A shallow copy."""
        return type(self)(self)

    def _missing(self, name: str) -> AttributeError:
        keys = ", ".join(map(str, self)) or "(none)"
        return AttributeError(f"This NestedMap has no key {name!r}. Its keys: {keys}.")


_known_to_torch = False
_introducing = threading.Lock()


def _introduce_to_torch() -> None:
    """Have torch's tree functions look inside a NestedMap, if the user has imported torch."""
    global _known_to_torch
    if "torch" not in sys.modules:
        return
    from torch.utils import _pytree

    def flatten(mapping: NestedMap) -> tuple[list[Any], list[str]]:
        return list(mapping.values()), list(mapping)

    def flatten_with_keys(mapping: NestedMap) -> tuple[list[Any], list[str]]:
        return [(_pytree.MappingKey(key), value) for key, value in mapping.items()], list(mapping)

    def unflatten(values: Iterable[Any], keys: list[str]) -> NestedMap:
        return NestedMap(zip(keys, values, strict=True))

    with _introducing:
        if not _known_to_torch:
            _pytree.register_pytree_node(
                NestedMap,
                flatten,
                unflatten,
                serialized_type_name="tokenmill.NestedMap",
                flatten_with_keys_fn=flatten_with_keys,
            )
            _known_to_torch = True
