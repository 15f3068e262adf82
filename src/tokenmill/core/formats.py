"""Versions of stored formats: reading an earlier one, and refusing a later one.

A format's reader passes what it read through `upgrade`, and then knows only the current version.
To change a format, raise its version and give that call a migration from the version before.
Throughout, `what` names the file or the state in an error.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from tokenmill.core.errors import DataError

T = TypeVar("T")

# Under version n, the function that turns data of version n into that of version n + 1.
Migrations = Mapping[int, Callable[[dict[str, Any]], dict[str, Any]]]


def upgrade(
    data: Any,
    what: object,
    *,
    version: int,
    format: str | None = None,
    migrations: Migrations | None = None,
) -> dict[str, Any]:
    """A copy of the mapping `data`, migrated to `version`. It must name the `format`, if given."""
    if format and not (isinstance(data, Mapping) and data.get("format") == format):
        raise DataError(f"{what} is not a {format} file. Check the path.")
    data = {**data}
    found = data.get("version")
    while migrations and type(found) is int and found < version and found in migrations:
        try:
            data = migrations[found](copy.deepcopy(data))
        except (LookupError, TypeError, ValueError) as error:
            raise DataError(
                f"{what} is damaged: it is not valid as version {found} ({error!r}). "
                "Restore it from a copy, or make it again."
            ) from error
        data["version"] = found = found + 1
    require_version(found, what, version=version)
    return data


class _Versioned(msgspec.Struct):
    version: int


def upgrade_json(
    content: bytes, what: object, *, version: int, migrations: Migrations | None = None
) -> bytes:
    """`upgrade` for a JSON object that is yet to be decoded. It may raise msgspec's errors."""
    if msgspec.json.decode(content, type=_Versioned).version == version:
        return content
    data = msgspec.json.decode(content)
    return msgspec.json.encode(upgrade(data, what, version=version, migrations=migrations))


def require_version(found: object, what: object, *, version: int, field: str = "version") -> None:
    """Refuse any version but ours. By itself, it is for what cannot migrate: a sample order."""
    if found == version and not isinstance(found, bool):
        return
    if type(found) is not int or found < 1:
        raise DataError(
            f"{what} is damaged: it has {field} {found!r}, which no tokenmill writes. "
            "Restore it from a copy, or make it again."
        )
    remedy = "Upgrade tokenmill." if found > version else "Use the release that wrote it."
    raise DataError(f"{what} has {field} {found}, and this tokenmill reads {version}. {remedy}")


@dataclass(frozen=True, kw_only=True)
class StateFormat:
    """The format of what one kind of loader returns from `state_dict`."""

    owner: str  # In errors: "the record loader's state".
    saved_by: str  # In errors: "pass what RecordLoader.state_dict() returned".
    version: int
    name: str | None = None  # The state's `format`, if it has one.
    migrations: Migrations | None = None

    @property
    def what(self) -> str:
        return f"The {self.owner}'s state"

    def parse(self, state: object, kind: type[T], check: Callable[[dict[str, Any]], None]) -> T:
        """`state` as a `kind`. `check` sees it once it is migrated, and may refuse it."""
        if not isinstance(state, Mapping) or "version" not in state:
            raise self.foreign("it has no version")
        if self.name and state.get("format") != self.name:
            raise self.foreign(f"its format is {state.get('format')!r}")
        current = upgrade(state, self.what, version=self.version, migrations=self.migrations)
        check(current)
        try:
            return msgspec.convert(current, kind)
        except msgspec.ValidationError as error:
            raise self.damaged(str(error)) from None

    def foreign(self, cause: str, hint: str = "") -> DataError:
        return self._error(f"This is not a {self.owner}'s state: {cause}", hint)

    def damaged(self, cause: str) -> DataError:
        return self._error(f"{self.what} is damaged: {cause}")

    def _error(self, problem: str, hint: str = "") -> DataError:
        remedy = f"Pass what {self.saved_by} returned, unchanged."
        return DataError(f"{problem}. {remedy} {hint}".rstrip())
