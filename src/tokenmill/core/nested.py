"""The one batch type."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from tokenmill.core import trees


class NestedMap(dict[str, Any]):
    """A dict whose keys are also attributes: `batch.input_ids is batch["input_ids"]`.

    Its tree functions descend dicts and lists in sorted key order, with paths like `a.b[0].c`.
    """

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

    def flatten(self) -> list[Any]:
        """The leaves."""
        return [value for _, value in trees.flatten_items(self)]

    def flatten_items(self) -> list[tuple[str, Any]]:
        """Each leaf's path and value."""
        return list(trees.flatten_items(self))

    def pack(self, values: Iterable[Any]) -> NestedMap:
        """The inverse of `flatten`: this structure with `values` as its leaves."""
        return trees.pack(self, values)

    def transform(self, function: Callable[[Any], Any]) -> NestedMap:
        """This structure with `function` applied to each leaf."""
        return trees.transform(self, function)

    def filter(self, keep: Callable[[str, Any], bool]) -> NestedMap:
        """The leaves for which `keep(path, value)` holds, without the branches left empty."""
        return trees.select(self, keep)

    def get_path(self, path: str) -> Any:
        """The leaf or branch at a path such as `a.b[0].c`."""
        return trees.get_path(self, path)

    def set_path(self, path: str, value: Any) -> None:
        """Put `value` at `path`. Missing branches are made; a list grows by one item at most."""
        trees.set_path(self, path, value)

    def same_structure(self, other: dict[str, Any]) -> bool:
        """Whether both have the same branches and keys, whatever their leaves."""
        return self.transform(lambda _: None) == trees.transform(other, lambda _: None)

    def union(self, other: dict[str, Any]) -> NestedMap:
        """The leaves of both. Where both have one, `other` wins."""
        return trees.union(self, other)

    def copy_structure(self) -> NestedMap:
        """New branches that share the leaves."""
        return self.transform(lambda leaf: leaf)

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
