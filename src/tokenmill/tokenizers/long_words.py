"""Refuses a word so long that tokenizing it would take minutes or gigabytes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import numpy as np

from tokenmill.core.utf8 import Utf8Texts
from tokenmill.tokenizers.base import BadText, Tokenizer
from tokenmill.tokenizers.commands import CorpusText
from tokenmill.tokenizers.engines import cut_finder
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.long_texts import pieces_of
from tokenmill.tokenizers.words.byte_level import ByteLevel

MAX_WORD_CHARS = 20_000_000  # 50 MB of Chinese without a space is below this.
_RUNS = (r"\S*", r"\s*")
# Their patterns also part letters, digits and punctuation, so base64 is no long word.
_BYTE_LEVEL_RUNS = (r"[^\s\d!-/:-@\[-`{-~]*", r"\d*", r"[^\sA-Za-z0-9]*", r"\s*")


def refuse_long_words(tokenizer: Tokenizer, texts: Sequence[str]) -> None:
    """Depends on the tokenizer alone, so that every engine takes the same texts."""
    limit = MAX_WORD_CHARS
    sizes = texts.sizes if isinstance(texts, Utf8Texts) else list(map(len, texts))
    if not (long := np.flatnonzero(np.greater(sizes, limit)).tolist()):
        return
    if isinstance(tokenizer, CorpusText):
        tokenizer = tokenizer.inner
    byte_level = isinstance(tokenizer, HuggingFaceTokenizer) and ByteLevel.of(tokenizer)
    for number in long:
        if isinstance(texts, Utf8Texts) and _has_spaces_throughout(texts, number, limit):
            continue
        text = texts[number]
        for pattern in _BYTE_LEVEL_RUNS if byte_level else _RUNS:
            for run in _long_runs(text, re.compile(pattern), limit):
                longest = max(map(len, pieces_of(run, cut_finder(tokenizer), limit // 100)))
                if longest > limit:
                    raise BadText(
                        number,
                        f"it has a word of {longest:,} characters, over the limit of {limit:,}",
                    )


def _has_spaces_throughout(texts: Utf8Texts, number: int, limit: int) -> bool:
    """A long word would fill one of these samples, which spares decoding a huge text."""
    content, step = texts.data[texts.starts[number] : texts.stops[number]], limit // 2
    samples = (content[at : at + min(step, 4096)].tobytes() for at in range(0, len(content), step))
    return all(re.search(rb"[!-~][ \n]", sample) for sample in samples)


def _long_runs(text: str, pattern: re.Pattern[str], limit: int) -> Iterator[str]:
    """Those above `limit`. Each must cover a multiple of it, so only these are looked at."""

    def end(of: str, start: int) -> int:
        match = pattern.match(of, start)
        return match.end() if match else start

    stop = 0
    for at in range(limit, len(text), limit):
        if at >= stop and (stop := end(text, at)) > at:
            start = at - end(text[at - limit : at][::-1], 0)
            if stop - start > limit:
                yield text[start:stop]
