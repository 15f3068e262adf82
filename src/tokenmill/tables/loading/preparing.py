"""One call that makes a loader for each split."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from tokenmill.core.errors import ConfigError, did_you_mean
from tokenmill.tables.loading.loader import (
    DataLoader,
    JittorDataLoader,
    OneflowDataLoader,
    PaddleDataLoader,
    TorchDataLoader,
)

_log = logging.getLogger(__name__)

_HELD_OUT = re.compile(r"(dev|test|val|valid|validation|eval|evaluation)(ing)?(set|data|dataset)?")
_NAMED: dict[str | None, type[DataLoader]] = {
    kind._backend: kind
    for kind in (TorchDataLoader, PaddleDataLoader, JittorDataLoader, OneflowDataLoader)
}


def prepare_dataloader(
    dataset: Any,
    batch_size: int = 16,
    shuffle: bool | Collection[str] | None = None,
    *,
    backend: str | None = "numpy",
    non_train_batch_size: int | None = None,
    non_train_sampler: Any = None,
    **options: Any,
) -> Any:
    """A loader for a data set, or `{name: loader}` for a bundle or a mapping of data sets.

    A split with `train` in its name is for training. Only those shuffle, unless `shuffle`
    lists names, and only they take `drop_last` and `endless`. `options` are `DataLoader`'s; for
    several splits, a sampler is given as `{name: sampler}`.
    """
    make = partial(_NAMED.get(backend, DataLoader), backend=backend)
    splits = dict(dataset.iter_datasets()) if hasattr(dataset, "iter_datasets") else dataset
    if not isinstance(splits, Mapping):
        if isinstance(shuffle, Collection):
            raise ConfigError("shuffle names splits, and this is one data set. Give True or False.")
        return make(dataset, batch_size, bool(shuffle), **options)

    training = [name for name in splits if _is_training(name)]
    others = [name for name in splits if name not in training]
    if isinstance(shuffle, Collection):
        shuffled = [shuffle] if isinstance(shuffle, str) else list(shuffle)
        _require_known("shuffle", shuffled, splits)
    else:
        shuffled = training if shuffle is None or shuffle else []
        if shuffle and not training:
            raise ConfigError(
                "shuffle=True shuffles the splits with train in their name, and there is "
                f"none among {others}. Give shuffle a list of names."
            )
        for name in others:
            if shuffled is training and "train" in str(name).lower():
                _log.warning(
                    "The split %r is taken for evaluation, and is not shuffled. To shuffle it, "
                    "give shuffle a list of names.",
                    name,
                )
    samplers = _per_split("sampler", options.pop("sampler", None), splits, list(splits))
    samplers |= _per_split("non_train_sampler", non_train_sampler, splits, others)
    given = options.pop("batch_sampler", None)
    batch_samplers = _per_split("batch_sampler", given, splits, list(splits))

    loaders = {}
    for name, split in splits.items():
        size, own = batch_size, {"training": name in training, **options}
        if name in others:
            size = batch_size if non_train_batch_size is None else non_train_batch_size
            own |= {"drop_last": False, "endless": False, "training": False}
        loaders[name] = make(
            split, size, name in shuffled, samplers.get(name), batch_samplers.get(name), **own
        )
    return loaders


def _is_training(name: object) -> bool:
    """`train` as a word decides. As part of a word it yields to one such as `dev` or `test`."""
    letters = r"[^\W\d_]+"
    if "train" in re.findall(letters, str(name).lower()):
        return True
    words = re.findall(letters, re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).lower())
    return any("train" in word for word in words) and not any(map(_HELD_OUT.fullmatch, words))


def _require_known(argument: str, names: Collection[str], splits: Mapping[str, Any]) -> None:
    for name in names:
        if name not in splits:
            hint = did_you_mean(str(name), map(str, splits))
            raise ConfigError(f"{argument} names {name!r}, which is not a split. {hint}")


def _per_split(
    argument: str, given: Any, splits: Mapping[str, Any], sharing: list[str]
) -> dict[str, Any]:
    if given is None:
        return {}
    if isinstance(given, Mapping):
        _require_known(argument, given, splits)
        return dict(given)
    if len(sharing) != 1:
        raise ConfigError(
            f"One {argument} cannot serve the splits {sharing}: it holds one data set's length "
            f"and place. Give {argument} as {{name: sampler}}."
        )
    return {sharing[0]: given}


def _with_backend(backend: str) -> Callable[..., Any]:
    def prepare(ds_or_db: Any, batch_size: int = 16, shuffle: Any = None, **options: Any) -> Any:
        return prepare_dataloader(ds_or_db, batch_size, shuffle, backend=backend, **options)

    prepare.__name__ = prepare.__qualname__ = f"prepare_{backend}_dataloader"
    prepare.__doc__ = f'`prepare_dataloader` with `backend="{backend}"`.'
    return prepare


prepare_torch_dataloader = _with_backend("torch")
prepare_paddle_dataloader = _with_backend("paddle")
prepare_jittor_dataloader = _with_backend("jittor")
prepare_oneflow_dataloader = _with_backend("oneflow")
