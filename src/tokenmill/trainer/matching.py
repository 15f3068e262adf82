"""Batches and outputs, matched by name to the parameters of the functions that take them."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from tokenmill.core.errors import ConfigError, DataError

Renaming = Mapping[str, str] | Callable[[Any], Any] | None


def named(value: Any) -> Mapping[Any, Any] | None:
    """The fields of a mapping or a dataclass."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def numbered(value: Any) -> Mapping[Any, Any]:
    """As `named`, with a sequence's items called `_0`, `_1`..., and a bare value `_single`."""
    if isinstance(value, list | tuple):
        return {f"_{position}": item for position, item in enumerate(value)}
    return {"_single": value} if (fields := named(value)) is None else fields


def adapted(value: Any, mapping: Renaming) -> Any:
    if mapping is None:
        return value
    if callable(mapping):
        return mapping(value)
    renamed: dict[Any, Any] = {}
    for old, item in numbered(value).items():
        new = mapping.get(old, old)
        if renamed.setdefault(new, item) is not item:
            raise ConfigError(f"{mapping} gives two fields the name {new!r}. Rename the other too.")
    return renamed


class Matched:
    """Calls `function` with the fields that it names. `declared` has its signature, if given."""

    def __init__(self, function: Callable[..., Any], name: str, declared: Any = None) -> None:
        self.function, self.name = function, name
        self._parameters = inspect.signature(declared or function).parameters.values()

    def __call__(self, *sources: Mapping[Any, Any]) -> Any:
        wanted = {}
        takes_all = False
        for parameter in self._parameters:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise ConfigError(
                    f"{self.name} takes {parameter} by position, so no field can be matched to it. "
                    "Give it named parameters."
                )
            if parameter.kind is parameter.VAR_KEYWORD:
                takes_all = True
            else:
                wanted[parameter.name] = parameter.default is parameter.empty
        given: dict[str, Any] = {}
        for source in sources:
            for key, value in source.items():
                if (takes_all or key in wanted) and given.setdefault(key, value) is not value:
                    raise DataError(
                        f"{self.name} takes {key!r}, which the batch and the model's output both "
                        "hold, as different objects. Rename one, or use output_mapping."
                    )
        if missing := [key for key, required in wanted.items() if required and key not in given]:
            available = list(dict.fromkeys(key for source in sources for key in source))
            raise DataError(
                f"{self.name} needs {missing}, but only {available} are available. "
                "Rename the fields or the parameters, or use input_mapping or output_mapping."
            )
        return self.function(**given)


class ModelCall:
    """One of a model's functions, from a batch to named outputs."""

    def __init__(
        self,
        model: Any,
        chosen: str | None,
        usual: tuple[str, ...],
        output_mapping: Renaming,
        by_name: bool,
    ) -> None:
        plain = getattr(model, "_orig_mod", model)  # torch.compile hides the signature.
        names = (chosen,) if chosen else (*usual, "forward", "execute")
        name = next((name for name in names if callable(getattr(plain, name, None))), None)
        if name is None:
            raise ConfigError(f"{type(plain).__name__} has no method {' or '.join(names)}. Add it.")
        method = getattr(plain, name)
        function = model if name in ("forward", "execute") else method  # Runs the model's hooks.
        self._matched = Matched(function, f"{type(plain).__name__}.{name}", method)
        self._output_mapping, self._by_name = output_mapping, by_name

    def __call__(self, batch: Any, *, needs_loss: bool) -> Mapping[Any, Any]:
        if self._by_name and isinstance(batch, Mapping):
            result = self._matched(batch)
        else:
            result = self._matched.function(batch)
        output = named(adapted(result, self._output_mapping))
        if output is None:
            raise DataError(
                f"{self._matched.name} returned a {type(result).__name__}. "
                "Return a dict or a dataclass, or make one with output_mapping."
            )
        if needs_loss and output.get("loss") is None:
            raise DataError(
                f"{self._matched.name} returned {list(output)}, but no 'loss'. Return one: "
                "training needs it, and so does evaluation without metrics."
            )
        return output


def loss_weight(batch: Any, output: Mapping[Any, Any]) -> float:
    """How many things the loss is the mean of: `loss_weight`, else the batch's samples."""
    if (weight := output.get("loss_weight")) is not None:
        return float(weight.item() if hasattr(weight, "item") else weight)
    return float(_samples(batch) or 1)


def _samples(batch: Any) -> int | None:
    if len(shape := getattr(batch, "shape", [])):
        return int(shape[0])
    if isinstance(batch, list | tuple) or named(batch) is not None:
        return next(filter(None, map(_samples, numbered(batch).values())), None)
    return None
