"""gigatoken, for the byte-level BPE that it is verified for. Doubtful text is routed past it."""

from __future__ import annotations

import math
import os
import threading
import unicodedata
from typing import Any

import msgspec
import numpy as np

from tokenmill.core.arrays import offsets_of
from tokenmill.tokenizers.base import Encoded
from tokenmill.tokenizers.byte_level import (
    CL100K,
    CL100K_WHOLE_END,
    GPT2,
    O200K,
    TEKKEN,
    ByteLevel,
    split_step,
)
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.long_texts import encode_in_pieces, pieces_of, reference_in_pieces
from tokenmill.tokenizers.rare_characters import RareCharacters, code_points

_FIRST_PROCESS = os.getpid()
_PIECE_CHARS = 2 << 20
_DOUBTFUL_CHARS = 128  # About so much text around a doubtful character goes to the reference.
_STRETCH_CHARS = 16 << 20
_CACHE_BYTES_PER_CORE = 100 << 20

# Letters, marks and numbers that are newer than the reference's Unicode tables.
# benchmarks/sweep.py shows that nothing else differs.
_NEWER = """88F B53-B54 C5C CDC 1ACF-1AF0 A7CE-A7CF A7D2 A7D4 A7DD A7E2 A7F1
AB6C-AB6D 107BB-107BF 10940-10959 10EC5-10EFB 11B0A 11B60-11B67 11DB0-11DF1 1246F-1247F 12550-12686
16EA0-16ED3 16FF2-16FF6 187F8-187FF 18CD6-18DF2 18E00-191D2 1B123-1B128 1B168 1D127-1D128
1D250-1D281 1D6A6 1DF1F-1DFFF 1E6C0-1E6FF 2B73A-2B73F 2B81E 2CEA2-2CEAD 323B0-33479"""
_NO_LONGER_LOWER_CASE = 0x295
_BYTE_SPELLINGS = [*map(chr, [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)])]
_FLAGS = ("single_word", "lstrip", "rstrip")


class GigatokenEngine:
    name = "gigatoken"

    def __init__(self, tokenizer: HuggingFaceTokenizer, parts: ByteLevel) -> None:
        self._parts, self._vocab_size = parts, tokenizer.vocab_size
        self._reference = reference_in_pieces(tokenizer, parts.find_cut)
        self._content, self._doubtful_ids = _simplified(tokenizer, parts)
        points = code_points(_NEWER)
        if parts.pattern in (O200K, TEKKEN):
            points.append(_NO_LONGER_LOWER_CASE)
        self._rare = RareCharacters([*points, *(_numbers() if parts.single_digits else [])])
        self._core = self._load()
        self._growth = _Growth()

    @classmethod
    def of(cls, tokenizer: HuggingFaceTokenizer) -> GigatokenEngine | None:
        model, parts = tokenizer.spec["model"], ByteLevel.of(tokenizer)
        options = ("byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")
        if parts is None or "merges" not in model or any(map(model.get, options)):
            return None
        if parts.composes and not all(_composed(token["content"]) for token in tokenizer.added):
            return None
        try:
            return cls(tokenizer, parts)
        except (RuntimeError, ValueError):
            return None

    def _load(self) -> Any:
        from gigatoken.gigatoken_rs import load_hf_json

        return load_hf_json(self._content)

    def encode(self, texts: list[str]) -> Encoded:
        self._growth.allow_for(max(map(len, texts), default=0))
        cut = self._parts.find_cut
        return encode_in_pieces(self._routed, texts, cut, _PIECE_CHARS, self._vocab_size)

    def _routed(self, texts: list[str]) -> Encoded:
        encoded, doubtful = self._attempt(texts)
        if not doubtful:
            return encoded
        cut = [list(pieces_of(texts[n], self._parts.find_cut, _DOUBTFUL_CHARS)) for n in doubtful]
        pieces = [piece for each in cut for piece in each]
        again, numbers = self._attempt(pieces)
        again = again.replacing(numbers, self._reference([pieces[n] for n in numbers]))
        lengths = np.add.reduceat(again.lengths, offsets_of(np.array(list(map(len, cut))))[:-1])
        return encoded.replacing(doubtful, Encoded(again.ids, lengths))

    def _attempt(self, texts: list[str]) -> tuple[Encoded, list[int]]:
        """gigatoken's ids, and the numbers of the texts for which they may be wrong."""
        if not texts:
            return Encoded.from_lists([]), []
        if self._parts.adds_space:
            texts = [text if text[:1] in " " else f" {text}" for text in texts]
        wide = [number for number, text in enumerate(texts) if not text.isascii()]
        data: list[Any] = texts  # gigatoken reads ASCII where it lies, and converts the rest.
        if 4 * sum(len(texts[number]) for number in wide) > sum(map(len, texts)):
            data = [text.encode() for text in texts]  # So that it is not converted twice.
        utf8 = [texts[number].encode() if data is texts else data[number] for number in wide]
        doubtful = {wide[number] for number in self._rare.holders(utf8)}
        if self._parts.composes:
            doubtful.update(number for number in wide if not _composed(texts[number]))
        if self._parts.pattern == CL100K_WHOLE_END:
            doubtful.update(number for number, text in enumerate(texts) if _ends_in_indent(text))
        encoded = self._encode(data)
        if len(wanted := self._doubtful_ids) and encoded.ids.max(initial=0) >= wanted[0]:
            positions = np.flatnonzero(encoded.ids >= int(wanted[0]))
            positions = positions[np.isin(encoded.ids[positions], wanted)]
            owners = np.searchsorted(offsets_of(encoded.lengths), positions, side="right") - 1
            doubtful.update(owners.tolist())
        return encoded, sorted(doubtful)

    def _encode(self, texts: list[str] | list[bytes]) -> Encoded:
        if self._growth.too_large(sum(map(len, texts))):
            self._core = self._load()
        # Its pool of threads does not survive a fork.
        rows = self._core.encode_batch(texts, parallel=os.getpid() == _FIRST_PROCESS)
        return Encoded(rows.layout.content.data, np.diff(rows.layout.offsets.data))


def _simplified(tokenizer: HuggingFaceTokenizer, parts: ByteLevel) -> tuple[bytes, Any]:
    """A plainer tokenizer for gigatoken, and the ids whose presence shows that the two may differ.

    It has every byte, no normalizer and no flags on added tokens. Digits are added tokens in it,
    which sets them apart in the same way.
    """
    spec, added = tokenizer.spec, tokenizer.added
    model = spec["model"]
    missing = [spelling for spelling in _BYTE_SPELLINGS if spelling not in model["vocab"]]
    stand_ins = {spelling: n for n, spelling in enumerate(missing, tokenizer.vocab_size)}
    vocab = {**model["vocab"], **stand_ins} if stand_ins else model["vocab"]
    # The reference looks for those that are not `normalized` first.
    every = len({token.get("normalized") for token in added}) > 1
    whole_end = parts.pattern == CL100K_WHOLE_END
    every |= parts.adds_space or whole_end  # Those apply between added tokens too.
    doubtful = [token["id"] for token in added if every or any(map(token.get, _FLAGS))]
    plain = [{**token, **dict.fromkeys(_FLAGS, False), "normalized": False} for token in added]
    if parts.single_digits:
        taken = {token["content"] for token in added}
        flags = dict.fromkeys([*_FLAGS, "normalized", "special"], False)
        digits = [digit for digit in "0123456789" if digit not in taken]
        plain += [{"id": vocab[digit], "content": digit, **flags} for digit in digits]
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    split: Any = {**step, "use_regex": True}
    if parts.pattern != GPT2:
        steps = [split_step(CL100K if whole_end else parts.pattern), {**step, "use_regex": False}]
        split = {"type": "Sequence", "pretokenizers": steps}
    simple = {
        "added_tokens": plain,
        "pre_tokenizer": split,
        "model": {**model, "type": "BPE", "vocab": vocab, "dropout": None, "unk_token": None},
    }
    return msgspec.json.encode(simple), np.array(sorted([*doubtful, *stand_ins.values()]), np.int64)


def _ends_in_indent(text: str) -> bool:
    last = text[-1:]
    if not last.isspace() or last in "\r\n":
        return False
    end = text[len(text.rstrip()) :]
    return "\n" in end or "\r" in end


def _composed(text: str) -> bool:
    return unicodedata.is_normalized("NFC", text)


def _numbers() -> list[int]:
    """What the reference takes for a digit, beyond ASCII. They all lie in the first two planes."""
    from tokenizers import Regex, normalizers

    points = np.r_[0x80:0x3400, 0xA000:0xAC00, 0xF900:0x20000].astype("<u4")
    text = points.tobytes().decode("utf-32-le")
    return list(map(ord, normalizers.Replace(Regex(r"\P{N}+"), "").normalize_str(text)))


class _Growth:
    """gigatoken caches every word that it meets, for ever, and only the process's size shows it.

    The least size over a stretch of text counts, less what the longest text may occupy, so that
    huge documents are not taken for growth.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._chars = self._stretches = self._longest = 0
        self._least = self._start = math.inf

    def allow_for(self, chars: int) -> None:
        self._longest = max(self._longest, chars)

    def too_large(self, chars: int) -> bool:
        with self._lock:
            self._chars += chars
            if chars < _STRETCH_CHARS // 256 and self._chars < _STRETCH_CHARS:
                return False
            self._least = min(self._least, _resident_bytes() or self._stretches * _STRETCH_CHARS)
            if self._chars < _STRETCH_CHARS:
                return False
            self._start = min(self._start, self._least)
            allowed = _CACHE_BYTES_PER_CORE * _cores_in_use() + 8 * self._longest
            grown = self._least - self._start > allowed
            self._chars, self._stretches, self._least = 0, self._stretches + 1, math.inf
            if grown:
                self._start, self._longest = math.inf, 0
            return grown


def _cores_in_use() -> int:
    """The size of gigatoken's pool, whose threads have a cache each. On Ray, a worker has one."""
    if (given := os.environ.get("RAYON_NUM_THREADS", "")).isdecimal() and int(given):
        return int(given)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _resident_bytes() -> int | None:
    """None where the system does not say: then the text itself stands for the growth."""
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return None
