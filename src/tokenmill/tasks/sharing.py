"""Making modules of several models one, by giving them the same weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from tokenmill.core.errors import ConfigError, did_you_mean


def share(models: Mapping[str, nn.Module], name: str, places: Sequence[str]) -> None:
    """Give every place, `TASK` or `TASK.MODULE`, the weights of the first."""
    kept = _tensors(models, name, places[0])
    for place in places[1:]:
        own = _tensors(models, name, place)
        for key in sorted(kept | own):
            first, other = (list(x[key].shape) if key in x else "absent" for x in (kept, own))
            if first != other:
                raise ConfigError(
                    f"shared.{name}: {key} is {first} in {places[0]} and {other} in {place}. "
                    "Give both the same sizes, or share less."
                )
        # By identity, so that a weight stays tied to those outside the module that it was tied to.
        new = {id(tensor): kept[key] for key, tensor in own.items()}
        for module in models[place.partition(".")[0]].modules():
            for key, tensor in _named(module, recurse=False).items():
                if id(tensor) in new:
                    setattr(module, key, new[id(tensor)])


def _named(module: nn.Module, *, recurse: bool) -> dict[str, Tensor]:
    kinds = (module.named_parameters, module.named_buffers)
    return {k: x for named in kinds for k, x in named(recurse=recurse, remove_duplicate=False)}


def _tensors(models: Mapping[str, nn.Module], name: str, place: str) -> dict[str, Tensor]:
    modules = {k: x for task, model in models.items() for k, x in model.named_modules(prefix=task)}
    if place not in modules:
        raise ConfigError(f"shared.{name}: there is no {place}. {did_you_mean(place, modules)}")
    return _named(modules[place], recurse=True)
