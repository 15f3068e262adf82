"""Which tokens of a vocabulary join into words, and which are never masked."""

from __future__ import annotations

import json
import logging
import unicodedata
from collections.abc import Iterable

import numpy as np

from tokenmill.core.arrays import Bytes
from tokenmill.corpus.corpus import Corpus

_log = logging.getLogger(__name__)

# Bits of a token's kind. A token continues a word if it JOINS and the one before is OPEN.
JOINS, OPEN, SPECIAL = 1, 2, 4
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies spell the other bytes with the characters from U+0100 on.
_BYTE_OF = {256 + n: byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


def token_kinds(
    corpus: Corpus, vocab_size: int, special: Iterable[int], whole_words: bool
) -> Bytes:
    """The kind of each id. Without `whole_words`, or a vocabulary, each token is a word."""
    tokenizer = corpus.tokenizer
    special = {
        *special,
        *corpus.special_ids.values(),
        *(tokenizer.control_ids if tokenizer else ()),
    }
    kinds = np.zeros(max(vocab_size, corpus.vocab_size or 0, max(special, default=0) + 1), np.uint8)
    if whole_words:
        found = _word_kinds(tokenizer.plain.files()) if tokenizer else {}
        kinds[list(found)] = list(found.values())
        if not found:
            _log.warning(
                "%s has no vocabulary that shows where words begin, so each token counts as a "
                "word. Set whole_words=False, or build the corpus with its tokenizer.",
                corpus.name,
            )
    kinds[list(special)] = SPECIAL
    return kinds


def _word_kinds(files: dict[str, bytes]) -> dict[int, int]:
    if "tokenizer.json" in files:
        spec = json.loads(files["tokenizer.json"])
        model, vocab = spec["model"], spec["model"]["vocab"]
        if isinstance(vocab, list):
            vocab = {piece: number for number, (piece, _) in enumerate(vocab)}
        if prefix := model.get("continuing_subword_prefix"):
            return {n: OPEN | JOINS * piece.startswith(prefix) for piece, n in vocab.items()}
        if suffix := model.get("end_of_word_suffix"):
            return {n: JOINS | OPEN * (not piece.endswith(suffix)) for piece, n in vocab.items()}
        if '"ByteLevel"' in json.dumps([spec.get("pre_tokenizer"), spec.get("decoder")]):
            return {
                number: _kind(piece.translate(_BYTE_OF).encode("latin-1", "replace"))
                for piece, number in vocab.items()
            }
        if model.get("type") == "WordLevel":
            return dict.fromkeys(vocab.values(), 0)
    elif "tokenizer.model" in files:
        import sentencepiece

        model = sentencepiece.SentencePieceProcessor(model_proto=files["tokenizer.model"])
        vocab = {model.id_to_piece(number): number for number in range(len(model))}
    else:
        return {}
    return {number: _kind(_piece_bytes(piece)) for piece, number in vocab.items()}


def _piece_bytes(piece: str) -> bytes:
    if len(piece) == len("<0x00>") and piece.startswith("<0x"):
        return bytes.fromhex(piece[3:5])
    return piece.replace("\u2581", " ").encode()


def _kind(spelling: bytes) -> int:
    """A word is a run of letters and digits; in scripts without spaces, whole characters."""
    if not spelling:
        return 0
    text = spelling.decode(errors="replace")
    joins = _in_word(text[0]) or 0x80 <= spelling[0] < 0xC0
    return JOINS * joins | OPEN * (text == " " or text[-1] == "\ufffd" or _in_word(text[-1]))


def _in_word(character: str) -> bool:
    if character.isascii():
        return character.isalnum()
    spaced = not unicodedata.name(character, "").startswith(_UNSPACED)
    return spaced and unicodedata.category(character)[0] in "LMN"
