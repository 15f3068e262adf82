"""Tokenizers that a `tokenizer.json` defines. The `tokenizers` library is their reference."""

from __future__ import annotations

import json
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import msgspec

from tokenmill.core.errors import DataError
from tokenmill.core.keys import digest
from tokenmill.tokenizers.aside import ReferenceAside, load_reference
from tokenmill.tokenizers.base import Encoded, Tokenizer

# The first models on the hub name no special tokens in their files, and rely on these spellings.
_USUAL_SPELLINGS = {
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "<|endoftext|>"),
    "eos": ("</s>", "<|end_of_text|>", "<eos>", "<|endoftext|>"),
    "pad": ("<pad>", "[PAD]"),
    "unk": ("<unk>", "[UNK]"),
    "cls": ("[CLS]", "<s>"),
    "sep": ("[SEP]",),
    "mask": ("[MASK]", "<mask>"),
}
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_SLICE_CHARS = 1 << 19  # The library needs some 100 bytes for each character in a call.
_MOST_IDS = 1 << 27  # The library walks through every id up to the largest.
_ASIDE_CHARS = 1 << 15
_SLOW_TO_LOAD_BYTES = 1 << 19


class HuggingFaceTokenizer(Tokenizer):
    """`content` is a `tokenizer.json`, `config` a `tokenizer_config.json`, `source` their name."""

    def __init__(self, content: bytes, config: Mapping[str, Any], source: str) -> None:
        self.content = content  # Kept as it came: parsing and printing changes Unigram's scores.
        self.config = dict(config)
        self.source = source
        self._references: dict[bool, Any] = {}
        self._aside: ReferenceAside | None = None
        self._lock = threading.Lock()
        try:
            self.spec: dict[str, Any] = msgspec.json.decode(content)
            vocab = self.spec["model"]["vocab"]
            if isinstance(vocab, list):
                vocab = {piece: number for number, (piece, _) in enumerate(vocab)}
            self.vocab: dict[str, int] = vocab
            if (largest := max(vocab.values(), default=0)) >= _MOST_IDS:
                raise self._invalid(f"it has the id {largest}, and the limit is {_MOST_IDS:,}")
            self.added: list[dict[str, Any]] = self._added_tokens()
            self._added_ids = {token["content"]: token["id"] for token in self.added}
            self.vocab_size = 1 + max([*vocab.values(), *self._added_ids.values()])
        except DataError:
            raise
        except _MALFORMED as error:
            raise self._invalid(f"{type(error).__name__}: {error}") from None
        self.special_ids = self._roles(self._usual_roles())
        specials = {token["id"] for token in self.added if token.get("special")}
        self.control_ids = frozenset(specials - {self.special_ids.get("unk")})
        if "unk" in self.special_ids and not self._makes_unknowns():
            self.control_ids |= specials

    def _invalid(self, cause: str) -> DataError:
        return DataError(f"{self.source} is not a valid tokenizer ({cause}). Check the file.")

    def _makes_unknowns(self) -> bool:
        model = self.spec["model"]
        return model.get("unk_token") is not None or model.get("unk_id") is not None

    def _added_tokens(self) -> list[dict[str, Any]]:
        """The added tokens under the ids that the library gives them, which a file may not state.

        Asking the library costs 0.15 s of start-up, so a file that numbers them as the library
        would is taken at its word.
        """
        tokens = self.spec.get("added_tokens") or []
        new = [token["id"] for token in tokens if token["content"] not in self.vocab]
        if new == list(range(len(self.vocab), len(self.vocab) + len(new))) and all(
            self.vocab.get(token["content"], token["id"]) == token["id"] for token in tokens
        ):
            return tokens
        return json.loads(self.reference().to_str())["added_tokens"]

    def _usual_roles(self) -> dict[str, int]:
        return {
            role: self._added_ids[spelling]
            for role, spellings in _USUAL_SPELLINGS.items()
            for spelling in reversed(spellings)
            if spelling in self._added_ids
        }

    def reference(self, literal: bool = False) -> Any:
        """The library's tokenizer, made on first use."""
        with self._lock:
            if literal not in self._references:
                try:
                    reference = load_reference(self.content)
                except BaseException as error:  # A panic in the library is no `Exception`.
                    if isinstance(error, KeyboardInterrupt):
                        raise
                    raise self._invalid(str(error)) from None
                reference.encode_special_tokens = literal
                self._references[literal] = reference
            return self._references[literal]

    @contextmanager
    def reference_aside(self) -> Iterator[None]:
        """Meanwhile another process loads the reference, and answers calls with little text."""
        aside = None
        has_python = sys.executable and not hasattr(sys, "frozen")  # A bundle would run itself.
        if not self._references and len(self.content) >= _SLOW_TO_LOAD_BYTES and has_python:
            with suppress(OSError):
                self._aside = aside = ReferenceAside(self.content)
        try:
            yield
        finally:
            if aside:
                aside.close()
                self._aside = None

    def encode_reference(self, texts: list[str], *, literal: bool = False) -> Encoded:
        aside = None if literal or False in self._references else self._aside
        if aside and sum(map(len, texts)) <= _ASIDE_CHARS and (answer := aside.encode(texts)):
            return Encoded.from_lists(answer)
        rows: list[list[int]] = []
        start = chars = 0
        for stop, text in enumerate(texts, 1):
            chars += len(text)
            if chars >= _SLICE_CHARS or stop == len(texts):
                reference = self.reference(literal)
                try:
                    batch = reference.encode_batch_fast(texts[start:stop], add_special_tokens=False)
                except Exception as error:
                    raise self._invalid(str(error)) from None
                rows += [encoding.ids for encoding in batch]
                start, chars = stop, 0
        return Encoded.from_lists(rows)

    def _decode(self, ids: list[int]) -> str:
        return self.reference().decode(ids, skip_special_tokens=False)

    def token_to_id(self, token: str) -> int | None:
        return self._added_ids.get(token, self.vocab.get(token))

    def template(self) -> tuple[list[int], list[int]]:
        if (self.spec.get("post_processor") or {}).get("type") in (None, "ByteLevel"):
            return [], []
        from tokenizers import Encoding

        probe = Encoding()
        probe.pad(1, pad_id=self.vocab_size)  # One token that no template can hold.
        ids = self.reference().post_process(probe).ids
        middle = ids.index(self.vocab_size)
        return ids[:middle], ids[middle + 1 :]

    def files(self) -> dict[str, bytes]:
        config = json.dumps(self.config, indent=1).encode()
        return {"tokenizer.json": self.content, "tokenizer_config.json": config}

    @cached_property
    def fingerprint(self) -> str:
        try:
            return self._fingerprint()
        except _MALFORMED as error:
            raise self._invalid(f"{type(error).__name__}: {error}") from None

    def _fingerprint(self) -> str:
        model = dict(self.spec["model"])
        vocab = model.pop("vocab")
        merges = [m if isinstance(m, str) else " ".join(m) for m in model.pop("merges", [])]
        model.pop("type", None)  # Older files leave it out.
        ordered = vocab if isinstance(vocab, list) else sorted(vocab, key=vocab.__getitem__)
        added = [{**token, "special": None, "normalized": None} for token in self.added]
        if self.spec.get("normalizer"):  # Without one, `normalized` changes nothing.
            added = [{**token, "special": None} for token in self.added]
        parts = [self.spec.get("normalizer"), self.spec.get("pre_tokenizer"), model]
        return digest(
            "tokenizer.json/1",
            _essence([*parts, sorted(added, key=lambda token: token["id"])]),
            ordered,
            sorted(self.vocab.values()) if len(vocab) <= max(self.vocab.values()) else None,
            merges,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.content, self.config, self.source)


def _essence(value: Any) -> Any:
    """A part of a `tokenizer.json`, less what differs between spellings of the same thing."""
    if isinstance(value, list):
        return [_essence(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _essence(item)
        for key, item in value.items()
        if key not in ("trim_offsets", "str_rep")
        and not (item is None or item == "" or item is _DEFAULTS.get(key, False))
    }


_DEFAULTS = {"use_regex": True, "split": True, "strip_accents": None}
