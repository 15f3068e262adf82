"""Where JSON's brackets and commas stand, found without decoding it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenmill.core.arrays import Bytes, Ints
from tokenmill.readers.lines import positions_of

_QUOTE, _BACKSLASH, COMMA = b'"\\,'
_KEY = re.compile(rb'\s*("[^"\\]*(?:\\.[^"\\]*){0,1000}")\s*:\s*')
_OBJECT = re.compile(rb"\[\s*\{")


class Outline(NamedTuple):
    """The brackets and commas outside strings."""

    places: Ints
    marks: Bytes
    depths: Ints  # How many brackets are open after each.


class Member(NamedTuple):
    key: str
    value_at: int
    holds_objects: bool


def outline(content: bytes, depth: int = 0) -> Outline:
    """`content` starts outside a string, inside `depth` brackets."""
    codes = np.frombuffer(content, np.uint8)
    quotes = positions_of(_QUOTE, codes)
    escaped = (codes[quotes - 1] == _BACKSLASH) & (quotes > 0)
    if (codes[quotes[escaped] - 2] == _BACKSLASH).any():  # The backslash may itself be escaped.
        paired = np.frombuffer(content.replace(b"\\\\", b"__"), np.uint8)
        escaped &= paired[quotes - 1] == _BACKSLASH
    quotes = quotes[~escaped]
    found = [np.empty(0, np.int64)]
    for at in range(0, len(codes), 1 << 22):  # In parts, to bound the memory for a huge record.
        part = codes[at : at + (1 << 22)]
        curly = part | 0x20  # Square brackets become curly ones.
        places = np.flatnonzero((curly == 0x7B) | (curly == 0x7D) | (part == COMMA)) + at
        found.append(places[np.searchsorted(quotes, places) & 1 == 0])
    places = np.concatenate(found)
    marks = codes[places]
    steps = (marks | 0x20 == 0x7B).astype(np.int8) - (marks | 0x20 == 0x7D)
    return Outline(places, marks, np.cumsum(steps, dtype=np.int64) + depth)


def members(content: bytes, found: Outline, *, at_key: bool = False) -> Iterator[Member]:
    """Those of the outermost object. With `at_key`, one may start at the first byte."""
    before_key = (found.depths == 1) & ((found.marks == COMMA) | (found.marks == ord("{")))
    for place in [0] * at_key + (found.places[before_key] + 1).tolist():
        if match := _KEY.match(content, place):
            try:
                key = json.loads(match[1])
            except ValueError:
                continue
            yield Member(key, match.end(), bool(_OBJECT.match(content, match.end())))
