"""Where a SentencePiece model starts afresh."""

from __future__ import annotations

import re

from tokenmill.core.errors import DataError
from tokenmill.readers.example import proto_fields
from tokenmill.tokenizers.long_texts import FindCut, no_cut
from tokenmill.tokenizers.sentencepiece_model import SentencePieceTokenizer

_TRAINER, _NORMALIZER = 2, 3  # Fields of the model.
_TYPE, _BPE = 3, b"\x02"
_NAME, _RULES = 1, 2
_STOCK_RULES = (b"nfkc", b"nmt_nfkc", b"nfkc_cf", b"nmt_nfkc_cf")  # None of them spans a space.
# Letters by every version of Unicode. A pattern with them takes 5 ms to compile: do it late.
LETTER = (
    "[A-Za-zа-яぁ-ん\u4e00-\u9fa5가-힣"
    "\u03b1-\u03c9\u05d0-\u05ea\u0627-\u063a\u0641-\u064a"  # Greek, Hebrew and Arabic.
    "\u0915-\u0939\u0995-\u09a8\u0e01-\u0e2e]"  # Devanagari, Bengali and Thai.
)
_SPANS_SPACE = re.compile(r"\w▁| ")


def sentencepiece_cuts(tokenizer: SentencePieceTokenizer) -> FindCut:
    """A lone space between letters, if the model is BPE and no piece reaches across one.

    Unigram has no cuts: how it rounds a sum of scores depends on all the text before.
    """
    model = tokenizer.reference()
    if not _is_plain_bpe(tokenizer.content) or tokenizer.token_to_id("▁") is None:
        return no_cut
    for number in range(tokenizer.vocab_size):
        # How an unused piece is taken apart depends on where else the text has it.
        if model.is_unused(number) or _SPANS_SPACE.search(model.id_to_piece(number)):
            return no_cut
    whole, first = model.normalize("a b"), model.normalize("a")
    skips = [skip for skip in (1, 0) if whole == first + model.normalize(" b"[skip:])]
    if not skips or whole.lstrip("▁") != "a▁b":
        return no_cut
    space = re.compile(f" (?<={LETTER} )(?={LETTER})")

    def find_cut(text: str, start: int) -> tuple[int, int] | None:
        match = space.search(text, start)
        return (match.start(), match.start() + skips[0]) if match else None

    return find_cut


def _is_plain_bpe(content: bytes) -> bool:
    try:
        settings = {
            (part, number): bytes(value)
            for part, _, message in proto_fields(memoryview(content))
            if part in (_TRAINER, _NORMALIZER)
            for number, _, value in proto_fields(message)
        }
    except DataError:
        return False
    return settings.get((_TRAINER, _TYPE)) == _BPE and (
        not settings.get((_NORMALIZER, _RULES))
        or settings.get((_NORMALIZER, _NAME)) in _STOCK_RULES
    )
