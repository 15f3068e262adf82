"""Functions on trees of dicts and lists, in sorted key order. All else is a leaf, even a tuple.

A path reads `a.b[0].c`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tokenmill.core.errors import ConfigError, did_you_mean

_DROP = object()


def split_path(path: str) -> list[str | int]:
    if not re.fullmatch(r"[^.\[\]]+(\.[^.\[\]]+|\[[0-9]{1,9}\])*", path):
        raise ConfigError(f"{path!r} is not a path. Write one like a.b[0].c.")
    return [name or int(index) for index, name in re.findall(r"\[(\d+)\]|([^.\[\]]+)", path)]


def join_path(path: str, part: str | int) -> str:
    return f"{path}[{part}]" if isinstance(part, int) else f"{path}.{part}" if path else part


def _parts(tree: Any) -> Iterable[Any]:
    return sorted(tree) if isinstance(tree, dict) else range(len(tree))


def flatten_items(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict | list):
        for part in _parts(tree):
            yield from flatten_items(tree[part], join_path(path, part))
    else:
        yield path, tree


def _rebuild(
    tree: Any, leaf: Callable[[str, Any], Any], path: str = "", prune: bool = False
) -> Any:
    if not isinstance(tree, dict | list):
        return leaf(path, tree)
    built = {
        part: _rebuild(tree[part], leaf, join_path(path, part), prune) for part in _parts(tree)
    }
    kept = {part: value for part, value in built.items() if value is not _DROP}
    if prune and path and not kept:
        return _DROP
    if isinstance(tree, list):
        return list(kept.values())
    result = tree.copy()  # Of the same type, and in the same order.
    for part in built.keys() - kept.keys():
        del result[part]
    result.update(kept)
    return result


def transform(tree: Any, function: Callable[[Any], Any]) -> Any:
    return _rebuild(tree, lambda _, value: function(value))


def select(tree: Any, keep: Callable[[str, Any], bool]) -> Any:
    return _rebuild(tree, lambda path, value: value if keep(path, value) else _DROP, prune=True)


def pack(tree: Any, values: Iterable[Any]) -> Any:
    given, leaves = list(values), sum(1 for _ in flatten_items(tree))
    if len(given) != leaves:
        raise ConfigError(f"the tree has {leaves} leaves. Give as many values, not {len(given)}.")
    remaining = iter(given)
    return transform(tree, lambda _: next(remaining))


def _child(tree: Any, part: Any, path: str) -> Any:
    if not isinstance(tree, list if isinstance(part, int) else dict) or part not in _parts(tree):
        hint = did_you_mean(str(part), tree) if isinstance(tree, dict) else "Check the path."
        raise ConfigError(f"the tree has no {path}: {part!r} is missing. {hint}")
    return tree[part]


def get_path(tree: Any, path: str) -> Any:
    for part in split_path(path):
        tree = _child(tree, part, path)
    return tree


def set_path(tree: Any, path: str, value: Any) -> None:
    """Missing branches are made, of the root's type. A list grows by one item at most."""
    parts: list[Any] = split_path(path)
    new_dict = type(tree)
    while len(parts) > 1 and isinstance(tree, dict | list) and parts[0] in _parts(tree):
        tree = tree[parts.pop(0)]
    first, *rest = parts
    for part in reversed(rest):
        value = new_dict({part: value}) if isinstance(part, str) else [value]
    fits = first in range(len(tree) + 1) if isinstance(tree, list) else isinstance(first, str)
    if not (fits and isinstance(tree, dict | list)) or any(isinstance(x, int) and x for x in rest):
        raise ConfigError(f"{path} does not fit the tree. Set the branches before it first.")
    if isinstance(tree, list) and first == len(tree):
        tree.append(value)
    else:
        tree[first] = value


def union(tree: Any, other: Any) -> Any:
    """Dicts and lists are merged. Where both have a leaf, `other` wins."""
    if isinstance(tree, dict) and isinstance(other, dict):
        merged = transform(tree, lambda value: value)
        merged.update({key: union(tree.get(key), value) for key, value in other.items()})
        return merged
    if isinstance(tree, list) and isinstance(other, list):
        longer = other if len(other) > len(tree) else tree
        common = list(map(union, tree, other))
        return common + transform(longer[len(common) :], lambda value: value)
    return transform(other, lambda value: value)
