"""What a tokenizer does before its model, for the parts whose behaviour is verified.

A *cut* is a space at which the tokenizer starts afresh: the ids of the whole are those of the text
before it, then those of the text after it. A *piece* lies between two cuts.
"""

from __future__ import annotations

import json
import re
import threading
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from tokenmill.core.utf8 import CODE_POINTS
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.long_texts import steps_of
from tokenmill.tokenizers.words.tables import Cuts, Unverified, require

# A character's entry: these flags, the length of its normal form << 8, and its place << 16.
KNOWN = 1
DOUBTFUL = 2  # Its normal form depends on its neighbours: its piece goes to the reference.
FLANK = 4  # It may stand beside a cut.
SEPARATOR = 8  # It is a cut, between two flanks.
AFTER_NARROW = 16  # It is doubtful, except after a character of three bytes or more.
# A normal form's entry: a code point, and its kind << 24. A word ends where the kind changes.
SPACE, ALONE, GROUP = 1, 2, 4
NEVER, IF_MISSING, ALWAYS = range(3)  # When a word gets the marker in front.
MARKER = "▁"

_WHITE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_BY_CHARACTER = {"BertNormalizer", "Lowercase", "StripAccents", "NFD", "NFKD", "Nmt"}
_COMPOSING = {"NFC", "NFKC", "Precompiled"}
_SPLITTERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit", "Digits", "Punctuation"}
# Beside the marks, these join the character before them in a composition or a grapheme.
_JOINERS = re.compile("[\u0e33\u0eb3\u1160-\u11ff\U0001f3fb-\U0001f3ff\U00016d67]")
# Where to look for a cut: the first character of each stands for the rest.
_CANDIDATES = (" ", "\n", ",", ".", "，", "。", "、", "\u4e00-\u9fa5")


class Rules:
    """Read from the tokenizer's parts. What they do to each character is asked of the reference."""

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        reference = tokenizer.reference()
        self.prefix = NEVER
        self.splits_at_marker = self.collapses = self.strips = False
        self.spellings: set[str] = set()  # A piece that holds one goes to the reference.
        self.has_metaspace = False
        self._edges: set[str] = set()
        self._read_pre_tokenizer(reference.pre_tokenizer)
        self._read_normalizer(reference.normalizer)
        self._read_added(tokenizer.added)
        if not self.drops_spaces:
            require(self._normal(" ") == MARKER or (self.has_metaspace and self._blank(" ")))
            require(self._normal(MARKER) in (MARKER, " "))
            require(not self.strips or self.prefix != NEVER)
            if not self.splits_at_marker:
                _require_separable(tokenizer.spec["model"])
        # The space at a cut is left out if the tokenizer drops it, or puts it back.
        self.skip = int(self.drops_spaces or self.prefix != NEVER)
        self.characters = np.zeros(CODE_POINTS, np.int64)
        self.forms = np.zeros(1 << 22, np.int32)
        flags = np.array([0, 0, FLANK, SEPARATOR, FLANK | SEPARATOR])  # By class.
        flanks, separators = flags & FLANK > 0, flags & SEPARATOR > 0
        cube = flanks[:, None, None] & separators[:, None] & flanks
        self.cuts = Cuts.of(np.zeros(CODE_POINTS, np.uint8), cube, self.skip)
        self._used = 0
        self._kinds: dict[str, int] = {}
        self._lock = threading.Lock()
        self.learn([*range(128), *(ord(each[0]) for each in _CANDIDATES)])
        useful = "".join(each for each in _CANDIDATES if self._cuts_at(each[0]))
        self._candidates = re.compile(f"[{useful}](?<=\\S.)(?=\\S)", re.DOTALL)

    @classmethod
    def of(cls, tokenizer: HuggingFaceTokenizer) -> Rules | None:
        try:
            return cls(tokenizer)
        except Unverified:
            return None

    def _read_pre_tokenizer(self, part: Any) -> None:
        from tokenizers import pre_tokenizers

        steps = steps_of(part and json.loads(part.__getstate__()))
        if steps and steps[-1]["type"] == "Metaspace":
            last = steps.pop()
            require(last["replacement"] == MARKER)
            require(last["prepend_scheme"] != "first" or not steps)
            self.prefix = NEVER if last["prepend_scheme"] == "never" else IF_MISSING
            self.splits_at_marker, self.has_metaspace = last["split"], True
        require(len(steps) <= 4)
        for step in steps:
            require(step["type"] in _SPLITTERS)
            require(step.get("behavior", "Isolated") in ("Isolated", "Contiguous"))
        self._splitters = [_built(pre_tokenizers.WhitespaceSplit(), step) for step in steps]
        self.drops_spaces = bool(steps)
        require(not steps or {step["type"] for step in steps} - {"Digits", "Punctuation"})

    def _read_normalizer(self, part: Any) -> None:
        from tokenizers import normalizers

        steps = steps_of(part and json.loads(part.__getstate__()))
        if steps and steps[0] == {"type": "Prepend", "prepend": MARKER}:
            require(not self.drops_spaces and not self.has_metaspace)
            self.prefix, steps = ALWAYS, steps[1:]
        while steps and steps[-1]["type"] in ("Strip", "Replace"):
            last = steps[-1]
            if last["type"] == "Strip":
                self.strips = True
            elif last["pattern"] == {"Regex": " {2,}"} and not self.collapses:
                require(
                    last["content"] == " " or (last["content"] == MARKER and not self._splitters)
                )
                self.collapses = True
            else:
                break
            require(self.drops_spaces or self.has_metaspace)
            steps.pop()
        self._types = {step["type"] for step in steps}
        self._only_precompiled = [step["type"] for step in steps] == ["Precompiled"]
        for number, step in enumerate(steps):
            if step["type"] != "Replace":
                require(step["type"] in _BY_CHARACTER | _COMPOSING)
            elif len(pattern := step["pattern"].get("String", "")) != 1:
                require(pattern and set(pattern).isdisjoint(_WHITE + MARKER))
                for earlier in steps[:number]:  # None of them may complete the pattern.
                    require(earlier["type"] == "Replace" and len(earlier["pattern"]["String"]) > 1)
                self.spellings.add(pattern)
                self._edges |= {pattern[0], pattern[-1]}
            else:  # What it puts in must not meet a step that looks at neighbours.
                require(all(later["type"] == "Replace" for later in steps[number:]))
        whole = _built(normalizers.Sequence([]), {"type": "Sequence", "normalizers": steps})
        self._normal = whole.normalize_str

    def _read_added(self, added: list[dict[str, Any]]) -> None:
        self._single_words = any(token.get("single_word") for token in added)
        for token in added:
            forms = {token["content"]}
            if token.get("normalized"):
                normal = self._normal(token["content"])
                forms.add(normal.strip(" ") or normal or token["content"])
            for form in forms:
                if self.drops_spaces or self.collapses or self.strips:
                    require(form and set(form).isdisjoint(_WHITE))
                if not self.drops_spaces and not set(form).isdisjoint(" " + MARKER):
                    require(len(form) > 1 and not form.strip(" " + MARKER))
                self._edges |= {form[:1], form[-1:]}
            self.spellings |= forms - {""}
        if self.drops_spaces:  # A token may swallow the spaces beside it, across a cut.
            require(all(self._normal(char).strip(_WHITE) == "" for char in _WHITE))
            require(self._blank(" "))

    def _blank(self, text: str) -> bool:
        form = self._normal(text)
        return bool(form) and not form.strip(_WHITE) if self.drops_spaces else form == " "

    def learn(self, code_points: Iterable[int]) -> None:
        """Fill in their entries. An entry appears last, since other threads read the tables."""
        with self._lock:
            new = [point for point in code_points if not self.characters[point]]
            entries, forms = [], list[int]()
            for char in map(chr, new):
                form, place = self._normal(char), self._used + len(forms)
                fits = len(form) < 256 and place + len(form) <= len(self.forms)
                flags = self._flags(char, form) if fits else DOUBTFUL
                if flags & DOUBTFUL:
                    form = ""
                entries.append(KNOWN | flags | len(form) << 8 | place << 16)
                forms += [ord(each) | self._kind(each) << 24 for each in form]
            self.forms[self._used : self._used + len(forms)] = forms
            self._used += len(forms)
            self.characters[new] = entries
            self.cuts.classes[new] = [
                1 + (entry & (FLANK | SEPARATOR)) // FLANK for entry in entries
            ]

    def _doubt(self, char: str, form: str) -> bool:
        if not form and not self.drops_spaces:
            return True
        if char == "\r" and "Precompiled" in self._types:  # It forms a grapheme with a line feed.
            return not (self.drops_spaces and self._blank("\r") and self._blank("\n"))
        category = unicodedata.category(char)
        first = unicodedata.normalize("NFKD", char)[0]
        if self._types & _COMPOSING:
            joins = unicodedata.category(first)[0] == "M" or _JOINERS.match(first)
            return bool(joins or category in ("Cf", "Cn", "Mn", "Mc", "Me") or _JOINERS.match(char))
        if form and self._types & {"NFD", "NFKD", "BertNormalizer"}:  # Marks may change places.
            return category == "Cn" or unicodedata.combining(first) != 0
        return False

    def _flags(self, char: str, form: str) -> int:
        if self._doubt(char, form):
            # Precompiled takes a grapheme of six bytes or more a character at a time.
            wide_mark = char >= "\u0800" and form == char and unicodedata.category(char)[0] == "M"
            return AFTER_NARROW if wide_mark and self._only_precompiled else DOUBTFUL
        if self.drops_spaces:
            return FLANK | SEPARATOR * (char in " \t\n\r" and self._blank(char))
        ends = {char, form[0], form[-1]}
        solid = ends.isdisjoint(_WHITE + MARKER) and ends.isdisjoint(self._edges)
        return FLANK * solid | SEPARATOR * (char == " ")

    def _kind(self, char: str) -> int:
        if not self.drops_spaces:
            return SPACE * (char in _WHITE)
        if (kind := self._kinds.get(char)) is None:
            kind = 0
            for number, splitter in enumerate(self._splitters):
                words = splitter.pre_tokenize_str(f"a{char}{char}a")
                kind |= (0, SPACE, GROUP << number, ALONE)[len(words) - 1]
            self._kinds[char] = kind = SPACE if kind & SPACE else kind
        return kind

    def find_cut(self, text: str, start: int) -> tuple[int, int] | None:
        """See `long_texts.FindCut`. A character that is a word by itself serves as well."""
        for match in self._candidates.finditer(text, start):
            at = match.start()
            points = list(map(ord, text[at - 1 : at + 2]))
            self.learn(points)
            before, here, after = self.characters[points].tolist()
            if before & after & FLANK and self._cuts_at(text[at]):
                return at, at + (self.skip if here & SEPARATOR else 0)
        return None

    def _cuts_at(self, char: str) -> bool:
        entry, form = int(self.characters[ord(char)]), self._normal(char).strip(" ")
        return bool(entry & SEPARATOR) or (
            self.drops_spaces
            and bool(entry >> 8 & 255 and self.forms[entry >> 16] >> 24 & (SPACE | ALONE))
            and all(set(each).isdisjoint(char + form) for each in self.spellings)
            and not (self._single_words and char.isalnum())
        )


def _built(blank: Any, state: dict[str, Any]) -> Any:
    """The library's object for one part of a `tokenizer.json`."""
    blank.__setstate__(json.dumps(state).encode())
    return blank


def _require_separable(model: dict[str, Any]) -> None:
    """The model sees a whole text as one word, so no token may reach across a cut.

    Unigram does not qualify: how it rounds a sum of scores depends on all the text before.
    """
    require("merges" in model and MARKER in model["vocab"])
    for option in ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"):
        require(not model.get(option))
    require(model.get("unk_token") is not None)  # Else a flank could vanish.
    require(not any(MARKER in token.lstrip(MARKER) for token in model["vocab"]))
