"""The bytes that each token stands for, so that text can be found without decoding a corpus."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.extended import Extended
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.lingvo import Bpe, VocabFile, Wpm
from tokenmill.tokenizers.sentencepiece_model import SentencePieceTokenizer

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_SHOWN = [*range(33, 127), *range(161, 173), *range(174, 256)]  # Bytes that spell themselves.
_BYTES_OF = dict(enumerate(sorted(set(range(256)) - set(_SHOWN)), 256))


def token_bytes(tokenizer: Tokenizer) -> list[bytes] | None:
    """By id, with a space for a mark of a word's edge. None if the tokens have no spelling."""
    if (known := _by_id(tokenizer)) is None:
        return None
    return [known.get(number, b"") for number in range(tokenizer.vocab_size)]


def _by_id(tokenizer: Tokenizer) -> dict[int, bytes] | None:
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return _of_json(tokenizer)
    if isinstance(tokenizer, Extended):
        inner = _by_id(tokenizer.inner)
        return inner and inner | {n: text.encode() for n, text in tokenizer.spellings.items()}
    if isinstance(tokenizer, SentencePieceTokenizer):
        model = tokenizer.reference()
        pieces = enumerate(model.id_to_piece(list(range(tokenizer.vocab_size))))
        return {n: _unmarked(piece, "▁", model.is_byte(n)) for n, piece in pieces}
    if isinstance(tokenizer, VocabFile):
        return {n: (tokenizer.delimiter + x).encode() for n, x in tokenizer.pieces.items()}
    if isinstance(tokenizer, Bpe):
        return {n: f"{x} ".replace("@@ ", "").encode() for n, x in tokenizer.pieces.items()}
    if isinstance(tokenizer, Wpm):
        return {n: _unmarked(x, "▁", False) for n, x in tokenizer.pieces.items()}
    return None


def _of_json(tokenizer: HuggingFaceTokenizer) -> dict[int, bytes]:
    spec, model = tokenizer.spec, tokenizer.spec["model"]
    parts = [spec.get(name) for name in ("normalizer", "pre_tokenizer", "decoder")]
    steps = {step.get("type"): step for step in _steps(parts)}
    prefix, suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
    whole_words = isinstance(model["vocab"], dict) and "merges" not in model and not prefix
    mark = steps.get("Metaspace", {}).get("replacement", "▁")

    def spelled(piece: str) -> bytes:
        before = after = b""
        if prefix and piece.startswith(prefix) and piece != prefix:
            piece = piece[len(prefix) :]
        elif (prefix or whole_words) and not {"ByteLevel", "Metaspace"} & steps.keys():
            before = b" "
        if suffix and piece.endswith(suffix):
            piece, after = piece[: -len(suffix)], b" "
        if "ByteLevel" in steps and max(own := piece.translate(_BYTES_OF), default="") < "\u0100":
            return before + own.encode("latin-1") + after
        return before + _unmarked(piece, mark, model.get("byte_fallback", False)) + after

    known = {number: spelled(piece) for piece, number in tokenizer.vocab.items()}
    return known | {token["id"]: token["content"].encode() for token in tokenizer.added}


def _steps(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _steps(each)


def _unmarked(piece: str, mark: str, may_be_byte: bool) -> bytes:
    if may_be_byte and (byte := _BYTE_PIECE.fullmatch(piece)):
        return bytes.fromhex(byte[1])
    return piece.replace(mark, " ").encode()
