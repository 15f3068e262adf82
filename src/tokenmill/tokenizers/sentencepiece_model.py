"""Tokenizers that a SentencePiece `.model` defines. Its library is their reference."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from tokenmill.core.errors import DataError
from tokenmill.core.files import StrPath, storage_errors
from tokenmill.core.keys import digest
from tokenmill.tokenizers.base import Encoded, Tokenizer, decode_runs


class SentencePieceTokenizer(Tokenizer):
    """`content` is a `.model`, `config` a `tokenizer_config.json`, `source` their name.

    As in the library, no text gives a control piece such as `</s>`.
    """

    control_ids = frozenset()

    def __init__(self, content: bytes, config: Mapping[str, Any], source: str) -> None:
        from sentencepiece import SentencePieceProcessor

        self.content, self.config, self.source = content, dict(config), source
        self._processor = processor = SentencePieceProcessor()
        try:
            processor.LoadFromSerializedProto(content)
        except (RuntimeError, OSError, ValueError) as error:
            raise DataError(
                f"{source} is not a valid SentencePiece model ({str(error).strip()}). "
                "Check the file."
            ) from None
        self.vocab_size = processor.get_piece_size()
        if not self.vocab_size:
            raise DataError(f"{source} is not a valid SentencePiece model (empty). Check the file.")
        roles = {role: getattr(processor, f"{role}_id")() for role in ("bos", "eos", "pad", "unk")}
        self.special_ids = self._roles({role: n for role, n in roles.items() if n >= 0})

    @classmethod
    def from_file(cls, path: StrPath, config: Mapping[str, Any]) -> SentencePieceTokenizer:
        with storage_errors(path):
            return cls(Path(path).read_bytes(), config, str(path))

    def reference(self) -> Any:
        """The library's processor."""
        return self._processor

    def encode_reference(self, texts: list[str], *, literal: bool = False) -> Encoded:
        # One text at a time: the caller has the threads, and a list of ints is large.
        return Encoded.from_each(map(self._processor.encode, texts))

    def _decode(self, ids: list[int]) -> str:
        processor = self._processor
        return decode_runs(
            ids,
            lambda n: processor.id_to_piece(n) if processor.is_control(n) else None,
            processor.decode,
        )

    def token_to_id(self, token: str) -> int | None:
        number = self._processor.piece_to_id(token)
        return number if self._processor.id_to_piece(number) == token else None

    def template(self) -> tuple[list[int], list[int]]:
        return self.configured_template()

    def files(self) -> dict[str, bytes]:
        config = json.dumps(self.config, indent=1).encode()
        return {"tokenizer.model": self.content, "tokenizer_config.json": config}

    @cached_property
    def fingerprint(self) -> str:
        return digest("sentencepiece/1", xxhash.xxh3_128_hexdigest(self.content))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.content, self.config, self.source)
