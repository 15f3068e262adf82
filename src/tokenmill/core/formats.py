"""The name and version that every stored format carries. `what` names the file or the state."""

from __future__ import annotations

from collections.abc import Mapping

from tokenmill.core.errors import DataError


def require_format(data: object, what: object, *, format: str, version: int) -> None:
    """Refuse `data` unless it is a mapping with this `format` and this `version`."""
    if not isinstance(data, Mapping) or data.get("format") != format:
        raise DataError(f"{what} is not a {format} file. Check the path.")
    require_version(data.get("version"), what, version=version)


def require_version(found: object, what: object, *, version: int, field: str = "version") -> None:
    """Refuse any version but ours. Call it before parsing: a later one may have other fields."""
    if found == version and not isinstance(found, bool):
        return
    if isinstance(found, int) and found > version:
        raise DataError(
            f"{what} has {field} {found}, and this tokenmill reads {version}. Upgrade tokenmill."
        )
    raise DataError(
        f"{what} is damaged: it has {field} {found!r}, which no tokenmill writes. "
        "Restore it from a copy, or make it again."
    )
