"""The one interface of every tokenizer."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, groupby, takewhile
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.arrays import Ints, Tokens, offsets_of
from tokenmill.core.errors import ConfigError, DataError, TokenmillError
from tokenmill.core.files import StrPath, atomic_write, storage_errors

DESCRIPTION_FILE = "tokenmill_tokenizer.json"
# The first of these that a folder has is its tokenizer.
MAIN_FILES = (DESCRIPTION_FILE, "tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")
_TEMPLATES = ("default", "tool_use")


class BadText(DataError):
    """Text `number` of a call cannot be tokenized. `cause` is a clause that says why."""

    def __init__(self, number: int, cause: str) -> None:
        super().__init__(number, cause)
        self.number, self.cause = number, cause

    def __str__(self) -> str:
        return f"Text {self.number}: {self.cause}. Repair it, or leave it out."


class Encoded(NamedTuple):
    """The ids of several texts, end to end."""

    ids: Tokens
    lengths: Ints

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> Encoded:
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls(np.fromiter(chain.from_iterable(rows), np.uint32, lengths.sum()), lengths)

    @classmethod
    def from_each(cls, rows: Iterable[Sequence[int]]) -> Encoded:
        """Holds one row at a time as Python integers, which take ten times the room."""
        ids, lengths = array("I"), []
        for row in rows:
            ids.extend(row)
            lengths.append(len(row))
        return cls(np.asarray(ids, np.uint32), np.array(lengths, np.int64))

    def rows(self) -> list[Tokens]:
        offsets = offsets_of(self.lengths).tolist()
        return list(map(self.ids.__getitem__, map(slice, offsets, offsets[1:])))

    def replacing(self, positions: Sequence[int], others: Encoded) -> Encoded:
        """These ids, with those of `others` in place of the texts at ascending `positions`."""
        offsets = offsets_of(self.lengths)
        pieces, start = [], 0
        for position, row in zip(positions, others.rows(), strict=True):
            pieces += [self.ids[start : offsets[position]], row]
            start = offsets[position + 1]
        lengths = self.lengths.copy()
        lengths[list(positions)] = others.lengths
        return Encoded(np.concatenate([*pieces, self.ids[start:]]), lengths)


Encode = Callable[[Sequence[str]], Encoded]


class Tokenizer(ABC):
    """Text to ids and back. Get one from `load_tokenizer` or `train_tokenizer`. `vocab_size` is
    one more than the largest id, and `special_ids` has ids by role, such as `eod` or `pad`.
    """

    vocab_size: int  # One more than the largest id, added tokens included.
    special_ids: Mapping[str, int]  # By role: eod, bos, eos, pad, unk, cls, sep, mask.
    control_ids: frozenset[int]  # Ids that come only from spelling out a special token.
    config: Mapping[str, Any] = MappingProxyType({})  # Its `tokenizer_config.json`.
    literal_in_corpora = False  # Whether a corpus keeps spelled-out special tokens as text.

    @property
    def plain(self) -> Tokenizer:
        """The tokenizer that a corpus's text goes through: this one, unless it adds commands."""
        return self

    @property
    def chat_template(self) -> str | None:
        """The Jinja source of the chat template; of several, the one named `default`."""
        return self.chat_templates.get("default")

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name. A lone one is `default`, and `tool_use` is for conversations with tools."""
        found = self.config.get("chat_template")
        if isinstance(found, list):
            found = {t.get("name"): t.get("template") for t in found if isinstance(t, dict)}
        found = found if isinstance(found, dict) else {"default": found}
        return {name: found[name] for name in _TEMPLATES if isinstance(found.get(name), str)}

    @property
    def named_tokens(self) -> dict[str, str]:
        """The spellings that a chat template knows by name, such as `bos_token` or `eot_token`."""
        # Under these classes transformers knows only the tokens that the config names.
        plain = self.config.get("tokenizer_class") in (
            "PreTrainedTokenizerFast",
            "TokenizersBackend",
        )
        roles = {} if plain else self.special_ids
        by_role = {f"{role}_token": self.decode([number]) for role, number in roles.items()}
        return by_role | {name: token["content"] for name, token in named_in(self.config).items()}

    def with_config(self, config: Mapping[str, Any]) -> Tokenizer:
        """A copy that is saved with another `tokenizer_config.json`, of the same tokens."""
        other = copy.copy(self)
        other.config = config
        return other

    def encode(self, text: str) -> list[int]:
        """The text's own ids: nothing is added at either end."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]:
        """What `encode` gives for each text."""
        if isinstance(texts, str):
            raise ConfigError("encode_batch takes a list of texts. For one text, call encode.")
        texts = list(texts)
        for number, text in enumerate(texts):
            if problem := text_problem(text):
                raise DataError(f"Text {number} {problem}. Repair it, or leave it out.")
        return [row.tolist() for row in self.encode_reference(texts).rows()]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, with special tokens spelled out."""
        values: list[int] = ids.tolist() if hasattr(ids, "tolist") else [int(i) for i in ids]
        for value in (min(values), max(values)) if values else ():
            if not 0 <= value < self.vocab_size:
                raise DataError(
                    f"Id {value} is outside this tokenizer's 0 to {self.vocab_size - 1}. "
                    "Decode with the tokenizer that made the ids."
                )
        return self._decode(values)

    def save(self, folder: StrPath) -> None:
        """Write the files that `load_tokenizer(folder)` reads."""
        files = self.files()
        for name in takewhile(lambda name: name not in files, MAIN_FILES):
            if Path(folder, name).exists():
                raise ConfigError(
                    f"{Path(folder, name)} would hide the saved tokenizer. Use another folder."
                )
        with storage_errors(folder):
            Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            with atomic_write(Path(folder, name)) as file:
                file.write(content)

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the mapping from text to ids, whatever the files are called."""

    @abstractmethod
    def token_to_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it; None if it has none."""

    @abstractmethod
    def files(self) -> dict[str, bytes]: ...

    @abstractmethod
    def encode_reference(self, texts: list[str], *, literal: bool = False) -> Encoded:
        """The ids by definition. With `literal`, a special token's spelling is ordinary text."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def template(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer's makers put before and after a sequence."""
        return [], []

    def configured_template(self) -> tuple[list[int], list[int]]:
        """What the config's `add_bos_token` and `add_eos_token` ask for."""
        ids = self.special_ids
        before, after = (
            [ids[role]] if role in ids and self.config.get(f"add_{role}_token") else []
            for role in ("bos", "eos")
        )
        return before, after

    def _roles(self, usual: Mapping[str, int]) -> dict[str, int]:
        """Ids by role: the `usual` ones, except where the config names a token, or none."""
        roles = dict(usual)
        for role in ("bos", "eos", "pad", "unk", "cls", "sep", "mask"):
            if f"{role}_token" in self.config:
                roles.pop(role, None)
                named = self.config[f"{role}_token"]
                spelling = named.get("content") if isinstance(named, dict) else named
                if isinstance(spelling, str) and (found := self.token_to_id(spelling)) is not None:
                    roles[role] = found
        if "eos" in roles or "sep" in roles:
            roles["eod"] = roles["eos" if "eos" in roles else "sep"]
        return roles


def named_in(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The special tokens that a `tokenizer_config.json` names, each with at least its `content`."""
    values = {name: value for name, value in config.items() if name.endswith("_token")}
    for group in ("model_specific_special_tokens", "extra_special_tokens"):
        values |= config[group] if isinstance(config.get(group), dict) else {}
    entries = {name: {"content": x} if isinstance(x, str) else x for name, x in values.items()}
    return {
        name: entry
        for name, entry in entries.items()
        if isinstance(entry, dict) and isinstance(entry.get("content"), str)
    }


def decode_runs(
    ids: list[int], spelling: Callable[[int], str | None], decode: Callable[[list[int]], str]
) -> str:
    """Ids with a `spelling` print it, and each run of the others is decoded alone."""
    return "".join(
        decode(list(run)) if ordinary else "".join(spelling(n) or "" for n in run)
        for ordinary, run in groupby(ids, lambda n: spelling(n) is None)
    )


def text_problem(text: object) -> str | None:
    """Why `text` cannot be tokenized, as the end of a sentence; None if it can."""
    if not isinstance(text, str):
        return "is null" if text is None else f"is not text but of type {type(text).__name__}"
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            return f"holds a lone surrogate, U+{ord(text[error.start]):04X}"
    return None


def require_same_tokenizer(
    fingerprints: Iterable[tuple[str, str | None]],
    fix: str,
    error: type[TokenmillError] = DataError,
) -> None:
    """Refuse unless all `(owner, fingerprint)` pairs agree. An owner that records none passes.

    `fix` is the last sentence of the message, without its period.
    """
    known = [pair for pair in fingerprints if pair[1] is not None]
    for owner, fingerprint in known[1:]:
        first, expected = known[0]
        if fingerprint != expected:
            raise error(
                f"{owner} has another tokenizer ({fingerprint}) than {first} ({expected}), and "
                f"the ids of different tokenizers mean different things. {fix}."
            )
