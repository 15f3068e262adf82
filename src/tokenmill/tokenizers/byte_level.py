"""The byte-level BPE tokenizers whose way of splitting text is verified."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache

from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.long_texts import LETTER, FindCut, steps_of

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
CL100K, QWEN2 = (
    rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
)
O200K, TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}|{digits}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
    for ending, digits in ((f"{_ENDINGS}?", r"\p{N}{1,3}"), ("", r"\p{N}"))
)
# tiktoken's own spelling, which keeps the spaces at a text's end together.
CL100K_WHOLE_END = CL100K.replace(_SPACES, rf"\s++\z|{_SPACES}")
PATTERNS = (GPT2, CL100K, QWEN2, O200K, TEKKEN, CL100K_WHOLE_END)

# Each pattern ends a word between these, and none looks behind.
_BEFORE_SPACE = f"{LETTER}(?= )"
_BEFORE_STOP = f"{LETTER}(?=[ \n,.;(，。、])"


@dataclass(frozen=True)
class ByteLevel:
    pattern: str
    single_digits: bool  # Digits are set apart before the pattern applies.
    adds_space: bool
    composes: bool  # To NFC.
    find_cut: FindCut

    @classmethod
    def of(cls, tokenizer: HuggingFaceTokenizer) -> ByteLevel | None:
        normalizers = [step["type"] for step in steps_of(tokenizer.spec.get("normalizer"))]
        *steps, last = steps_of(tokenizer.spec.get("pre_tokenizer")) or [{}]
        if last.get("type") != "ByteLevel" or normalizers not in ([], ["NFC"]):
            return None
        adds_space = last.get("add_prefix_space", True)
        single_digits = steps == [{"type": "Digits", "individual_digits": True}]
        if last.get("use_regex", True):
            pattern = GPT2 if single_digits or not steps else None
        else:
            pattern = next((each for each in PATTERNS if steps == [split_step(each)]), None)
        if pattern is None or (adds_space and steps):
            return None
        find_cut = _cut_finder(tokenizer, _BEFORE_SPACE if adds_space else _BEFORE_STOP)
        return cls(pattern, single_digits, adds_space, bool(normalizers), find_cut)


def _cut_finder(tokenizer: HuggingFaceTokenizer, before_cut: str) -> FindCut:
    @cache
    def cuts() -> re.Pattern[str]:
        # An added token may span a cut, swallow the space after one, or ask what stands before it.
        spans = (
            "a" * bool(token.get("single_word"))
            + token["content"]
            + " " * bool(token.get("rstrip"))
            for token in tokenizer.added
        )
        pattern = re.compile(before_cut)
        return re.compile("(?!)") if any(map(pattern.search, spans)) else pattern

    def find_cut(text: str, start: int) -> tuple[int, int] | None:
        match = cuts().search(text, start)
        return (match.end(), match.end()) if match else None

    return find_cut


def split_step(pattern: str) -> dict[str, object]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
