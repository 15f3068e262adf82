"""Users' text, made safe to show."""

import re

# Control characters other than tab and newline, bidirectional overrides and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with whatever a terminal would obey, not show, spelled out as an escape."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def excerpt(text: str, max_chars: int = 60) -> str:
    """The start of `text`, quoted on one line, for a message."""
    return repr(text[:max_chars]) + ("..." if len(text) > max_chars else "")
