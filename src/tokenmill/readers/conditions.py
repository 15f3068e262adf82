"""`--where`: one key of a record, compared with one value. Nothing in it is run as code."""

from __future__ import annotations

import datetime
import json
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.text import excerpt

_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'|“[^”]*”|‘[^’]*’"""
_CONDITION = re.compile(
    rf"(?s)\s*({_QUOTED}|[^<>=!]+?)(\s*(?:[<>=!]=|[<>=])\s*|\s+(?:not\s+)?in\b(?!\s*[<>=!])\s*)(\S.*?)\s*"
)
_ITEM = re.compile(rf"(?s)\s*({_QUOTED}|[^,]*?)\s*(?:,|\Z)")
_NUMBER = re.compile(r"\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?\s*")
_JOINED = re.compile(r"\s(and|or|AND|OR)\s.*([<>=]|\sin\s)|&&|\|\||\s[<>=!]=?\s|[<>]")
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_MOST_CHARS = 1 << 14


@dataclass(frozen=True)
class _Operand:
    """A value as it was typed. Without quotes it may also be a number, true, false or null."""

    text: str
    quoted: bool
    number: int | float | None
    time: datetime.datetime | None

    @classmethod
    def of(cls, typed: str) -> _Operand:
        if re.fullmatch(_QUOTED, typed):
            return cls(_unquoted(typed), True, None, _time(_unquoted(typed)))
        return cls(typed, False, _number(typed), _time(typed))

    def equals(self, value: Any) -> bool:
        if value is None or isinstance(value, bool):
            if self.number is not None:
                return value == self.number
            return not self.quoted and _WORDS.get(self.text.lower(), self.text) is value
        if isinstance(value, str):
            if self.time and _time(value) == self.time:
                return True
            if value == self.text or self.quoted:
                return value == self.text
            if self.text.lower() in ("true", "false"):  # As a CSV file holds them.
                return value.lower() == self.text.lower()
        return self.number is not None and _number(value) == self.number


@dataclass(frozen=True)
class Condition:
    key: str
    comparison: str
    operands: tuple[_Operand, ...]
    text: str  # With its spaces evened out.

    @classmethod
    def parse(cls, typed: str) -> Condition:
        found = isinstance(typed, str) and len(typed) < _MOST_CHARS and _CONDITION.fullmatch(typed)
        if not found or not found[1].strip():
            raise _refused(typed, "is not KEY OP VALUE")
        key, comparison, value = found[1], " ".join(found[2].split()), found[3]
        comparison = "==" if comparison == "=" else comparison
        outside_quotes = re.sub(_QUOTED, "x", value)
        if _JOINED.search(outside_quotes):
            raise _refused(typed, "has several conditions. Give each its own --where")
        if outside_quotes[0] in "<>=!~\"'":
            raise _refused(typed, "has no comparison that is known, or a quote that is not closed")
        items = [value]
        if comparison.endswith("in"):
            inner = value[1:-1] if value[0] + value[-1] in ("[]", "()", "{}") else value
            items = list(filter(None, _ITEM.findall(inner)))
            if not items:
                raise _refused(typed, "lists no values")
        elif value[0] + value[-1] == "[]":
            raise _refused(typed, "compares with a list. Use in, or put text in quotes")
        name = _unquoted(key) if re.fullmatch(_QUOTED, key) else key
        return cls(name, comparison, tuple(map(_Operand.of, items)), f"{key} {comparison} {value}")

    def holds(self, value: Any) -> bool:
        """A null is neither above nor below. A `DataError` says why a value cannot be compared."""
        if isinstance(value, datetime.date | datetime.time):
            value = value.isoformat()
        elif isinstance(value, float) and abs(value) < 1e38 and float(np.float32(value)) == value:
            value = float(str(np.float32(value)))  # A float32 of 0.9 is read as 0.8999999761.
        if not (value is None or isinstance(value, str | Real | Decimal)):
            raise self._bad(f"is of type {type(value).__name__}")
        first = self.operands[0]
        if self.comparison not in _ORDERS:
            if not isinstance(value, str | bool | None) and not any(map(_fits, self.operands)):
                raise self._bad("is a number, not text")
            found = any(operand.equals(value) for operand in self.operands)
            return found == (self.comparison in ("==", "in"))
        if value is None or value == "":
            return False
        if first.number is None:
            if not isinstance(value, str):
                raise self._bad("is a number, not text")
            if first.time and (time := _time(value)):
                return _ORDERS[self.comparison](time, first.time)
            return _ORDERS[self.comparison](value, first.text)
        if (number := _number(value)) is None:
            raise self._bad(f"is {excerpt(str(value))}, not a number")
        return _ORDERS[self.comparison](number, first.number)

    def _bad(self, cause: str) -> DataError:
        return DataError(f"{self.key!r} {cause}, so --where {self.text!r} cannot compare it")


def _fits(operand: _Operand) -> bool:
    """Whether a number can be compared with it."""
    is_null = not operand.quoted and operand.text.lower() in ("null", "none")
    return operand.number is not None or is_null


def _number(value: Any) -> int | float | None:
    if isinstance(value, str):
        if not _NUMBER.fullmatch(value) or len(value) > 400:
            return None
        return int(value) if value.strip().lstrip("+-").isdigit() else float(value)
    return value if isinstance(value, int) else float(value)


def _time(text: str) -> datetime.datetime | None:
    """An ISO date or time, in UTC if it names no zone."""
    try:
        found = datetime.datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        return None
    return found.replace(tzinfo=found.tzinfo or datetime.timezone.utc) if "-" in text else None


def _unquoted(typed: str) -> str:
    try:
        return json.loads(typed) if typed[0] == '"' else typed[1:-1]
    except ValueError:  # A backslash of a Windows path.
        return typed[1:-1]


def _refused(typed: object, cause: str) -> ConfigError:
    return ConfigError(
        f"--where {excerpt(str(typed))} {cause}. Write it like 'score >= 3', 'meta.lang == en' or "
        "'source not in a,b'; the comparisons are ==, !=, <, <=, >, >=, in and not in."
    )
