"""The built-in objectives by name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import MISSING, fields
from importlib import import_module
from typing import Any

from tokenmill.core.errors import ConfigError, did_you_mean
from tokenmill.objectives.base import Objective

_MODULES = {
    "Causal": "causal",
    "CausalStreams": "streams",
    "BlankInfilling": "infilling.objective",
    "Cloze": "cloze",
    "MaskedLM": "masked",
    "SpanCorruption": "spans",
}
_ALIASES = {"gpt": "Causal", "xl": "CausalStreams", "glm": "BlankInfilling"}
_ALIASES |= {"bert": "MaskedLM", "mlm": "MaskedLM", "t5": "SpanCorruption"}


def objective_class(name: str) -> Any:
    """Letter case, hyphens and underscores do not count: `blank-infilling` will do."""
    names = {**_ALIASES, **{known.lower(): known for known in _MODULES}}
    found = names.get(name.lower().replace("-", "").replace("_", ""))
    if found is None:
        raise ConfigError(f"There is no objective {name!r}. {did_you_mean(name, _MODULES)}")
    return getattr(import_module(f"tokenmill.objectives.{_MODULES[found]}"), found)


def objective_from(settings: Mapping[str, Any]) -> Objective:
    """The inverse of `Objective.settings`."""
    arguments = dict(settings)
    kind = objective_class(str(arguments.pop("objective", None)))
    known = [field.name for field in fields(kind)]
    if unknown := sorted(arguments.keys() - set(known)):
        advice = did_you_mean(unknown[0], known)
        raise ConfigError(f"{kind.__name__} has no option {unknown[0]!r}. {advice}")
    if missing := [
        f.name for f in fields(kind) if f.default is MISSING and f.name not in arguments
    ]:
        raise ConfigError(f"{kind.__name__} needs {', '.join(missing)}. Set each of them.")
    return kind(**arguments)
