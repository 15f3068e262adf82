"""tiktoken's rank files as a `tokenizer.json`. A rank file does not say how text is split."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.core.arrays import Bytes, Ints, offsets_of
from tokenmill.core.errors import ConfigError, DataError, did_you_mean
from tokenmill.core.files import StrPath, read_json, storage_errors
from tokenmill.core.text import excerpt
from tokenmill.core.utf8 import PADDING
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.vocab_files import (
    BYTE_LEVEL,
    BYTE_SPELLINGS,
    GPT2_PATTERN,
    assembled,
    read_lines,
)
from tokenmill.tokenizers.words.tables import Spellings, code_points, kernel

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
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
_PATTERNS = {
    "r50k_base": GPT2_PATTERN,
    "p50k_base": GPT2_PATTERN,
    "cl100k_base": CL100K,
    "o200k_base": O200K,
    "llama3": CL100K,
    "qwen": QWEN2,
    "v1": QWEN2.partition(")|")[2],  # Less the endings such as 'll.
    "v2": TEKKEN,
}
_SPACE_AFTER_LAST_NEWLINE = re.compile(rb"[\r\n][ \t\v\f\xc2\xe1-\xe3][^\r\n]*\Z")
_END, _PROMPT_END = "<|endoftext|>", "<|endofprompt|>"
_FIM = {f"<|fim_{part}|>": n for n, part in enumerate(("prefix", "middle", "suffix"), 100258)}
_LAST_MERGES = kernel("byte_level_kernels", "last_merges")
_MOST_RESERVED = 1 << 16
_TEKKEN = (  # The special tokens of a file that lists none.
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_PUBLISHED = {  # By the start of the file's SHA-256.
    "306cd27f03c1a714eca7108e03d66b7d": ("r50k_base", {_END: 50256}),
    "94b5ca7dff4d00767bc256fdd1b27e5b": ("p50k_base", {_END: 50256}),
    "223921b76ee99bde995b7ff738513eef": (
        "cl100k_base",
        {_END: 100257, **_FIM, _PROMPT_END: 100276},
    ),
    "446a9538cb6c348e3516120d7c08b09f": ("o200k_base", {_END: 199999, _PROMPT_END: 200018}),
}


def tiktoken_file(
    path: StrPath, *, pattern: str = "", special_tokens: str = ""
) -> HuggingFaceTokenizer:
    """`special_tokens`, separated by spaces, are numbered after all others."""
    ranks = read_ranks(path)
    with storage_errors(path):
        checksum = hashlib.sha256(Path(path).read_bytes()).hexdigest()[:32]
    known_pattern, specials = _PUBLISHED.get(checksum, ("", {}))
    if not (pattern or known_pattern):
        raise ConfigError(
            f"{path} is a tiktoken rank file, which does not say how text is split. Name it as "
            f"tiktoken:{path},pattern=NAME, with one of: {', '.join(_PATTERNS)}."
        )
    new = [token for token in dict.fromkeys(special_tokens.split()) if token not in specials]
    first = 1 + max([*ranks.values(), *specials.values()])
    specials = specials | {token: number for number, token in enumerate(new, first)}
    return from_ranks(ranks, pattern or known_pattern, specials, {}, path)


def tekken_file(path: Path, config: dict[str, Any]) -> HuggingFaceTokenizer:
    """Mistral's `tekken.json`. Its special tokens come first, and the ranks after them."""
    content = read_json(path)
    try:
        settings = content["config"]
        reserved, size = settings["default_num_special_tokens"], settings["default_vocab_size"]
        if not 0 <= reserved <= min(size, _MOST_RESERVED):
            raise ValueError(f"{reserved} special tokens")
        listed = content.get("special_tokens")
        names = {e["rank"]: e["token_str"] for e in listed} if listed else dict(enumerate(_TEKKEN))
        specials = {names.get(n, f"<SPECIAL_{n}>"): n for n in range(reserved)}
        ranks = _ranks(path, "item", _rows(content["vocab"][: size - reserved]))
        regex = settings["pattern"]
    except DataError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise DataError(f"{path} is not a valid Tekken file ({error!r}). Restore it.") from None
    if (pattern := {known: name for name, known in _PATTERNS.items()}.get(str(regex))) is None:
        raise DataError(f"{path} splits text by an unknown pattern. Name a tokenizer.json.")
    shifted = {token: rank + reserved for token, rank in ranks.items()}
    return from_ranks(shifted, pattern, specials, config, path)


def _rows(items: list[Any]) -> list[list[str]]:
    entries = (each if isinstance(each, dict) else {} for each in items)
    return [[str(entry.get("token_bytes")), str(entry.get("rank"))] for entry in entries]


def read_ranks(path: StrPath) -> dict[bytes, int]:
    """From lines of base64 and a rank, or from Megatron's JSON list of the same."""
    lines = read_lines(path)
    if lines[0].lstrip().startswith("["):
        return _ranks(path, "item", _rows(read_json(path)))
    return _ranks(path, "line", map(str.split, lines))


def _ranks(path: StrPath, unit: str, rows: Iterable[list[str]]) -> dict[bytes, int]:
    ranks: dict[bytes, int] = {}
    for number, row in enumerate(rows, 1):
        try:
            if row:
                spelling, rank = row
                token = base64.b64decode(spelling, validate=True)
                if token in ranks or not 0 <= int(rank) < 1 << 31:
                    raise ValueError
                ranks[token] = int(rank)
        except ValueError:
            raise DataError(
                f"{path}, {unit} {number}: {excerpt(' '.join(row))} is not a new token in base64 "
                "and its rank. Name a tiktoken rank file."
            ) from None
    if len(set(ranks.values())) < len(ranks):
        raise DataError(f"{path} gives two tokens the same rank. Restore the file.")
    if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
        raise DataError(f"{path} has no token for the byte {missing[0]}. Restore the file.")
    return ranks


def from_ranks(
    ranks: Mapping[bytes, int],
    pattern: str,
    specials: Mapping[str, int],
    config: dict[str, Any],
    source: StrPath,
) -> HuggingFaceTokenizer:
    if pattern not in _PATTERNS:
        raise ConfigError(
            f"There is no split pattern {pattern}. {did_you_mean(pattern, _PATTERNS)}"
        )
    ordered = sorted(ranks, key=ranks.__getitem__)
    offsets = offsets_of(np.fromiter(map(len, ordered), np.int64, len(ordered)))
    data = np.frombuffer(b"".join([*ordered, bytes(PADDING)]), np.uint8)
    joined = code_points(BYTE_SPELLINGS)[data].tobytes().decode("utf-32-le")
    spellings = list(map(joined.__getitem__, map(slice, offsets.tolist(), offsets[1:].tolist())))
    vocab = dict(zip(spellings, map(ranks.__getitem__, ordered), strict=True))
    if taken := [token for token in specials if token in vocab]:
        raise ConfigError(f"{excerpt(taken[0])} is an ordinary token of {source}. Name another.")
    lefts = _last_merges(data, offsets).tolist()
    merges = [
        f"{token[:at]} {token[at:]}" for token, at in zip(spellings, lefts, strict=True) if at
    ]
    model = {
        "type": "BPE",
        "vocab": vocab | dict(specials),
        "merges": merges,
        # tiktoken finds a whole word that no merges lead to.
        "ignore_merges": len(merges) < int((np.diff(offsets) > 1).sum()),
    }
    regex = _PATTERNS[pattern]
    # tiktoken keeps a text's last white space whole here. That matters only if a token can span
    # the cut that the usual pattern makes.
    if pattern == "cl100k_base" and any(map(_SPACE_AFTER_LAST_NEWLINE.search, ranks)):
        regex = CL100K_WHOLE_END
    steps = [split_step(regex), BYTE_LEVEL | {"use_regex": False}]
    splitter = BYTE_LEVEL if regex == GPT2_PATTERN else {"type": "Sequence", "pretokenizers": steps}
    parts = {"pre_tokenizer": splitter, "decoder": BYTE_LEVEL, "model": model}
    return assembled(source, list(specials), config, **parts)


def split_step(pattern: str) -> dict[str, object]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _last_merges(data: Bytes, offsets: Ints) -> Ints:
    """For tokens in the order of their ranks, the size of the left one of the two parts that
    tiktoken joins into each. Zero if merging never gets there.

    The merges inside a token come in the same order in any context, so this one pair is enough.
    """
    bounds, offers = np.empty((2, np.diff(offsets).max() + 1), np.int64)
    lefts = np.empty(len(offsets) - 1, np.int64)
    _LAST_MERGES(Spellings.of(data, offsets[:-1], offsets[1:]), bounds, offers, lefts)
    return lefts
