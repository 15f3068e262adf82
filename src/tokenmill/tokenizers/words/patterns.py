"""A split's regular expression as an automaton, and the places where it provably starts afresh.

An *atom* is a part of a pattern that matches one character, such as `\\p{L}`. It is never
interpreted here: which characters it matches is asked of the reference. A *class* is the set of
atoms that a character matches, so the automaton needs one column for each class that occurs.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenmill.tokenizers.words.tables import DEAD, END, INSIDE, START, require

_ESCAPE = r"\\(?:[pP]\{[^}]+\}|u[0-9A-Fa-f]{4}|x\{[0-9A-Fa-f]+\}|[sSdDwWhHrntfv]|[^0-9A-Za-z])"
_TOKEN = re.compile(rf"\((?:\?(?:i?:|[=!]))?|\\z|{_ESCAPE}|.", re.DOTALL)
_REPEAT = re.compile(r"([?*+])([?+]?)|\{(\d{1,2})(,(\d{0,2}))?\}")
_CASELESS_ATOM = re.compile(r"[ -\-/-Z_-z]|\[[A-Za-z]+\]")
_LIGATURE = re.compile("ss|st|ff|fi|fl", re.IGNORECASE)  # One character, such as ß, matches two.
_ANY, _NOT_NEWLINE = r"[\s\S]", r"[^\n]"
_MOST_NODES = _MOST_STATES = 2000

# ("atom", atom), ("ahead", atom, whether it must match), ("all", parts), ("first", choices), or
# ("loop", part, whether it is greedy).
Tree = tuple[Any, ...]
_NOTHING: Tree = ("all", [])


class _Parser:
    """Reads the part of Oniguruma's syntax that never looks behind, nor beyond one character."""

    def __init__(self, pattern: str) -> None:
        require(pattern.count("(") < 100)
        self._pattern, self._at = pattern, 0
        self.tree = self._choices(caseless=False)
        require(self._at == len(pattern) and not _may_be_empty(self.tree))

    def _choices(self, *, caseless: bool) -> Tree:
        choices: list[list[Tree]] = [[]]
        while self._pattern[self._at : self._at + 1] not in ("", ")"):
            if self._pattern[self._at] == "|":
                self._at += 1
                choices.append([])
            else:
                choices[-1].append(self._repeated(self._item(caseless=caseless)))
        parts = [each[0] if len(each) == 1 else ("all", each) for each in choices]
        return parts[0] if len(parts) == 1 else ("first", parts)

    def _token(self) -> str:
        match = _TOKEN.match(self._pattern, self._at)
        require(match)
        assert match
        self._at = match.end()
        return match[0]

    def _item(self, *, caseless: bool) -> Tree:
        start, token = self._at, self._token()
        if token.startswith("("):
            inner = self._choices(caseless=caseless or token == "(?i:")
            require(self._token() == ")")
            if token == "(?i:":
                require(
                    not _LIGATURE.search(re.sub(r"[^\w|]", "", self._pattern[start : self._at]))
                )
            if token in ("(?=", "(?!"):
                require(inner[0] == "atom")
                return "ahead", inner[1], token == "(?="
            return inner
        if token in ("$", r"\z"):
            return "ahead", _NOT_NEWLINE if token == "$" else _ANY, False
        require(token not in "\\^]{}?*+")
        depth = int(token == "[")
        while depth:
            depth += {"[": 1, "]": -1}.get(self._token(), 0)
        atom = self._pattern[start : self._at]
        require(not re.search(r"(?<!\\)\[\^?\]", atom))
        require(not caseless or _CASELESS_ATOM.fullmatch(atom))
        return "atom", f"(?i:{atom})" if caseless else atom

    def _repeated(self, part: Tree) -> Tree:
        if not (match := _REPEAT.match(self._pattern, self._at)):
            return part
        require(not _may_be_empty(part))
        self._at = match.end()
        sign, mode, least, comma, most = match.groups()
        if sign:
            least, most = {"?": (0, 1), "*": (0, None), "+": (1, None)}[sign]
        else:
            least, most = int(least), int(most) if most else None if comma else int(least)
            require(most is None or least <= most)
        skip = _NOTHING
        if mode == "+":  # It gives nothing back, so it stops only where it must.
            require(part[0] == "atom")
            skip = ("ahead", part[1], False)
        rest: Tree = _NOTHING
        if most is None:
            rest = ("all", [("loop", part, mode != "?"), skip])
        for _ in range((most or 0) - least):
            choices = [("all", [part, rest]), skip]
            rest = ("first", choices[::-1] if mode == "?" else choices)
        return "all", [*[part] * least, rest]


def _may_be_empty(tree: Tree) -> bool:
    if tree[0] in ("all", "first"):
        return (all if tree[0] == "all" else any)(map(_may_be_empty, tree[1]))
    return tree[0] != "atom"


def parse(pattern: str) -> Tree:
    return _Parser(pattern).tree


class Pattern:
    """Matches as a backtracking engine does: at the leftmost place, the first choice that works."""

    def __init__(self, tree: Tree) -> None:
        self._nodes: list[Tree] = [("match",)]
        self._start = self._link(tree, 0)
        self.atoms = {node[1] for node in self._nodes if node[0] in ("atom", "ahead")}

    def _link(self, tree: Tree, after: int) -> int:
        """The node that matches `tree`, and then goes to the node `after`."""
        if tree[0] == "all":
            for part in reversed(tree[1]):
                after = self._link(part, after)
            return after
        here = len(self._nodes)
        require(here < _MOST_NODES)
        self._nodes.append((*tree, after))
        if tree[0] == "first":
            self._nodes[here] = ("first", [self._link(each, after) for each in tree[1]])
        elif tree[0] == "loop":
            again = self._link(tree[1], here)
            self._nodes[here] = ("first", [again, after] if tree[2] else [after, again])
        return here

    def _step(self, state: tuple[int, ...], atoms: frozenset[str]) -> tuple[tuple[int, ...], bool]:
        """The nodes left after a character, best first, and whether a match ends before it."""
        waiting, seen, following = list(reversed(state)), set(), list[int]()
        while waiting:
            if (number := waiting.pop()) in seen:
                continue
            seen.add(number)
            kind, *node = self._nodes[number]
            if kind == "match":
                return tuple(following), True
            if kind == "first":
                waiting += reversed(node[0])
            elif kind == "ahead":
                if (node[0] in atoms) == node[1]:
                    waiting.append(node[2])
            elif node[0] in atoms and node[1] not in following:
                following.append(node[1])
        return tuple(following), False

    def automaton(self, classes: Sequence[frozenset[str]]) -> Any:
        """By state and class: twice the next state, plus one if a match ends before the class."""
        numbers: dict[tuple[int, ...] | None, int] = {(): DEAD, None: START}
        states: list[tuple[int, ...]] = [(), (self._start,)]
        rows = []
        for here, state in enumerate(states):
            steps = {atoms: self._step(state, atoms) for atoms in {c & self.atoms for c in classes}}
            row = []
            for atoms in classes:
                following, matched = steps[atoms & self.atoms]
                if following not in numbers:
                    numbers[following] = len(states)
                    states.append(following)
                row.append(2 * numbers[following] + matched)
            row[INSIDE] = 0 if here == START else 2 * here
            rows.append(row)
            require(len(states) < _MOST_STATES)
        return np.array(rows, np.int32)


def provable_cuts(automata: Sequence[Any], size: int) -> Any:
    """By the classes of three characters: whether splits in turn start afresh after the first.

    A step is *unaffected* by a cut if every attempt that has just read the first character ends as
    it would at a text's end. A cut is sound once a step always splits there, if that step and all
    before it are unaffected. An earlier step may hide the third character from a later one.
    """
    cuts = np.zeros((size, size, size), bool)
    unaffected, matchable = np.ones_like(cuts), np.zeros(size, bool)
    for table in automata:
        following, matches = table >> 1, (table & 1).astype(bool)
        over = (following == DEAD) & ~matches  # By state and class.
        same = (matches == matches[:, [END]])[:, :, None] & over[following]
        here = np.stack([same[np.unique(column)].all(0) for column in following.T])
        alone = matches[following[START]]  # By two classes: a match begins at the first.
        splits = alone[:, :, None] | alone[None]
        hidden = matchable[:, None] | matchable[None]
        unaffected &= here & (here[:, :, [END]] | ~hidden)
        cuts |= unaffected & splits & (splits[:, :, [END]] | ~hidden)
        matchable |= (following != DEAD).any(0)
    for special in END, INSIDE:
        cuts[special] = cuts[:, special] = cuts[:, :, special] = False
    return cuts
