"""Tables for a terminal and for a notebook. Users' text stays text."""

from __future__ import annotations

import html
import reprlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenmill.core.text import printable

_END_ROWS = 5  # Shown at each end of a long table.
_MAX_CELL_WIDTH = 60
_MIN_CELL_WIDTH = 12
_short = reprlib.Repr()
_short.maxlist = _short.maxtuple = 20
_short.maxstring = _short.maxother = _MAX_CELL_WIDTH


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def _line(value: object) -> str:
    text = value[: 4 * _MAX_CELL_WIDTH] if isinstance(value, str) else _short.repr(value)
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _fitted(text: str, width: int) -> str:
    from rich.cells import cell_len, set_cell_size

    if cell_len(text) > width:
        return set_cell_size(text, width - 3) + "..."
    return set_cell_size(text, width)


@dataclass(frozen=True)
class Grid:
    """A table of `size` rows, of which only those shown are fetched."""

    caption: str
    header: Sequence[str]
    size: int
    row: Callable[[int], Sequence[object]]

    def _lines(self) -> list[list[str]]:
        whole = self.size <= 4 * _END_ROWS
        shown = [*range(_END_ROWS), None, *range(self.size - _END_ROWS, self.size)]
        gap = ["..."] * len(self.header)
        rows = [gap if n is None else self.row(n) for n in (range(self.size) if whole else shown)]
        return [list(map(_line, row)) for row in (self.header, *rows)]

    def text(self) -> str:
        from rich.cells import cell_len

        lines = self._lines()
        needed = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        room = shutil.get_terminal_size((100, 24)).columns - 3 * (len(needed) - 1)
        for limit in range(_MAX_CELL_WIDTH, _MIN_CELL_WIDTH - 1, -1):
            widths = [min(width, limit) for width in needed]
            if sum(widths) <= room:
                break
        shown = [" | ".join(map(_fitted, line, widths)).rstrip() for line in lines]
        shown.insert(1, "-+-".join("-" * width for width in widths))
        return "\n".join([self.caption, *shown])

    def html(self) -> str:
        def tags(tag: str, line: list[str]) -> str:
            texts = (html.escape(_fitted(text, 2 * _MAX_CELL_WIDTH).rstrip()) for text in line)
            # Notebooks typeset what lies between dollar signs, except within <code>.
            return f"<tr>{''.join(f'<{tag}><code>{text}</code></{tag}>' for text in texts)}</tr>"

        header, *rows = self._lines()
        return (
            f"<table><caption>{html.escape(self.caption)}</caption><thead>{tags('th', header)}"
            f"</thead><tbody>{''.join(tags('td', row) for row in rows)}</tbody></table>"
        )


class Tabular:
    """Prints as its `_grid`."""

    def _grid(self) -> Grid:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._grid().text()

    def _repr_html_(self) -> str:
        return self._grid().html()
