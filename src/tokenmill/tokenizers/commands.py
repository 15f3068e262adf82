"""GLM's command tokens, on its three tokenizers or on any other."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import ConfigError, require_whole
from tokenmill.core.utf8 import Utf8Texts
from tokenmill.tokenizers.base import Encode, Encoded, Tokenizer
from tokenmill.tokenizers.extended import Extended
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.sentencepiece_model import SentencePieceTokenizer
from tokenmill.tokenizers.vocab_files import without_special_tokens

_SPELLINGS = {
    "eos": "<|endoftext|>",
    "cls": "[CLS]",
    "mask": "[MASK]",
    "sep": "[SEP]",
    "unk": "[UNK]",
    "sop": "<|startofpiece|>",
    "eop": "<|endofpiece|>",
    "gmask": "[gMASK]",
    "smask": "[sMASK]",
    "dblock": "[dBLOCK]",
}
_WIDE_SPACE_LEADS = [0xC2, 0xE1, 0xE2, 0xE3]
_SWALLOW_SPACE = ("[MASK]", "[gMASK]", "[sMASK]")
_SENTENCE_ENDS = frozenset(".?!;:\n。？！；…")


def command_ids(
    special_ids: Mapping[str, int],
    vocab_size: int,
    *,
    block_lm: bool = True,
    task_mask: bool = True,
    block_mask: bool = True,
) -> tuple[dict[str, int], int]:
    """GLM's ids by role, and the size of the vocabulary with them.

    The roles are eos, pad and eod (one id), cls, mask, sep, unk, sop, eop, gmask, smask and dblock.
    Those that the vocabulary lacks follow it. One that has its commands is left as it is.
    """
    if "sop" in special_ids:
        return dict(special_ids), vocab_size
    eos = next((special_ids[r] for r in ("eos", "pad", "eod") if r in special_ids), None)
    ids = {} if eos is None else {"eos": eos}
    for role in ("cls", "mask", "unk", "sep"):  # GPT-2's configs call its one token `unk` too.
        if role in special_ids and (special_ids[role] != eos or role == "sep"):
            ids[role] = special_ids[role]
    if ids.keys() >= {"eos", "cls", "mask"}:
        ids.setdefault("sep", ids["eos"])  # As RoBERTa's `</s>` is.
    wanted = ["eos"]
    if block_lm:
        wanted += ["sop", "eop", "cls", "mask", "sep", "unk"]
        wanted += ["gmask", "smask"] * task_mask + ["dblock"] * block_mask
    new = [role for role in wanted if role not in ids]
    ids |= {role: number for number, role in enumerate(new, vocab_size)}
    return ids | {"pad": ids["eos"], "eod": ids["eos"]}, vocab_size + len(new)


def with_commands(tokenizer: Tokenizer, ids: Mapping[str, int] | None = None) -> Tokenizer:
    """`tokenizer`, encoding and decoding the commands: `ids` by role, or else `command_ids`."""
    if isinstance(tokenizer, CommandTokenizer) and ids in (None, tokenizer.special_ids):
        return tokenizer
    roles = dict(ids or command_ids(tokenizer.special_ids, tokenizer.vocab_size)[0])
    return CommandTokenizer(tokenizer, tokens=_tokens(tokenizer, roles), roles=roles)


def with_spelled_commands(tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer` with the commands that its vocabulary spells, as those of published GLMs do."""
    found = {role: tokenizer.token_to_id(token) for role, token in _SPELLINGS.items()}
    own = tokenizer.special_ids
    roles = {role: own[role] for role in ("cls", "mask", "sep") if role in own}
    roles |= {role: number for role, number in found.items() if number is not None}
    eos = roles.get("eos", own.get("eos", own.get("pad")))
    if eos is None or not roles.keys() >= {"sop", "eop", "cls", "mask"}:
        return tokenizer
    return with_commands(tokenizer, roles | {"eos": eos, "pad": eos, "eod": eos})


def sentence_ends(tokenizer: Tokenizer, ids: Iterable[int] | None = None) -> NDArray[np.bool_]:
    """For each id, or each of `ids`, whether its text holds a sentence's end mark or a newline."""
    numbers = range(tokenizer.vocab_size) if ids is None else ids
    texts = ("" if n in tokenizer.control_ids else tokenizer.decode([n]) for n in numbers)
    return np.array([not _SENTENCE_ENDS.isdisjoint(text) for text in texts], bool)


def glm_tokenizer(
    base: Tokenizer,
    *,
    legacy_ids: bool = False,
    block_lm: bool = True,
    task_mask: bool = True,
    block_mask: bool = True,
    sentinels: int = 0,
) -> Tokenizer:
    """GLM's BertWordPiece, GPT2BPE or ChineseSP, by the kind of `base`."""
    require_whole(0, sentinels=sentinels)
    if isinstance(base, SentencePieceTokenizer):
        roles = _chinese_ids(base.vocab_size, legacy_ids, block_lm, task_mask, block_mask)
    elif legacy_ids:
        raise ConfigError("legacy_ids is for GLM's Chinese SentencePiece model. Leave it out.")
    else:
        wanted = {"block_lm": block_lm, "task_mask": task_mask, "block_mask": block_mask}
        roles, _ = command_ids(base.special_ids, base.vocab_size, **wanted)
    tokens = _tokens(base, roles)
    size = max(base.vocab_size, 1 + max(roles.values()))
    for number in range(1, sentinels):
        pair = f"[MASK{number}]", f"<|startofpiece{number}|>"
        tokens += zip(pair, (size + 2 * number - 2, size + 2 * number - 1), strict=True)
    return CommandTokenizer(_literal(base) or base, tokens=tokens, roles=roles)


def _chinese_ids(
    size: int, legacy: bool, block_lm: bool, task_mask: bool, block_mask: bool
) -> dict[str, int]:
    """The original skips an id before sop. Its legacy count misses that, so eop's is used twice."""
    ids = {role: n for n, role in enumerate(("eos", "sep", "cls", "mask", "unk"), size)}
    if block_lm:
        ids |= {"sop": size + 6, "eop": size + 7}
        masks = ["gmask", "smask"] if legacy else ["smask", "gmask"]
        rest = masks * task_mask + ["dblock"] * block_mask
        ids |= {role: n for n, role in enumerate(rest, size + (7 if legacy else 8))}
    return ids | {"pad": size, "eod": size}


def _tokens(tokenizer: Tokenizer, roles: Mapping[str, int]) -> list[tuple[str, int]]:
    spellings = dict(_SPELLINGS)
    if tokenizer.token_to_id("[PAD]") == roles["eos"]:
        spellings["eos"] = "[PAD]"
    return [(token, roles[role]) for role, token in spellings.items() if role in roles]


def _literal(tokenizer: Tokenizer) -> Tokenizer | None:
    """A tokenizer whose ordinary ids are the literal ids of `tokenizer`, if there is one."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return without_special_tokens(tokenizer)
    return None if tokenizer.control_ids else tokenizer


class CommandTokenizer(Extended):
    """`encode` parses commands, as a prompt needs. A corpus keeps their spellings as text."""

    kind = "commands"
    literal_in_corpora = True

    def __init__(
        self, inner: Tokenizer, *, tokens: list[tuple[str, int]], roles: dict[str, int]
    ) -> None:
        super().__init__(inner, tokens=tokens, roles=roles)
        self.special_ids = roles
        if roles.get("unk", self.vocab_size) < inner.vocab_size:
            self.control_ids -= {roles["unk"]}

    def with_tokens(self, tokens: list[tuple[str, int]]) -> CommandTokenizer:
        tokens = list((self._ids | dict(tokens)).items())
        return CommandTokenizer(self.inner, tokens=tokens, roles=dict(self.special_ids))

    @cached_property
    def plain(self) -> Tokenizer:
        literal = _literal(self.inner)
        blanks = [c for c in map(chr, range(0x3001)) if c.isspace()]
        if literal and not len(literal.encode_reference([*blanks, "".join(blanks * 2)]).ids):
            return literal
        return CorpusText(literal or self.inner, tokens=[])

    def _parts(self, text: str) -> list[str]:
        parts = super()._parts("" if text.isspace() else text)
        for place in range(1, len(parts), 2):
            if parts[place] in _SWALLOW_SPACE:
                parts[place - 1] = parts[place - 1].rstrip()
        return parts

    def encode_reference(self, texts: list[str], *, literal: bool = False) -> Encoded:
        return super().encode_reference(_unblanked(texts) if literal else texts, literal=literal)

    def _decode(self, ids: list[int]) -> str:
        inner = self.inner
        if isinstance(inner, HuggingFaceTokenizer) and _decoder_type(inner) == "WordPiece":
            pieces = (self._spelling(n) or inner.reference().id_to_token(n) or "" for n in ids)
            return " ".join(pieces).replace(" ##", "")
        return super()._decode(ids)

    def template(self) -> tuple[list[int], list[int]]:
        return [], []


class CorpusText(Extended):
    """The literal ids of `inner`, but none for blank text."""

    kind = "corpus-text"

    def encode_reference(self, texts: list[str], *, literal: bool = False) -> Encoded:
        return self.inner.encode_reference(_unblanked(texts), literal=True)

    def through(self, encode: Encode) -> Encode:
        """Its ids, from a faster way to the ordinary ids of `inner`."""
        if self.inner.control_ids:
            return lambda texts: self.encode_reference(list(texts))
        return lambda texts: encode(_unblanked_utf8(texts))


def _unblanked(texts: list[str]) -> list[str]:
    return ["" if text.isspace() else text for text in texts]


def _unblanked_utf8(given: Sequence[str]) -> Utf8Texts:
    """Decodes only the texts whose first and last bytes could be those of white space."""
    texts = Utf8Texts.of(given)
    first, last = texts.data[texts.starts], texts.data[texts.stops - 1]
    maybe = ((first <= 32) | np.isin(first, _WIDE_SPACE_LEADS)) & ((last <= 32) | (last >= 0x80))
    blank = [number for number in np.flatnonzero(maybe).tolist() if texts[number].isspace()]
    stops = texts.stops.copy()
    stops[blank] = texts.starts[blank]
    return Utf8Texts(texts.data, texts.starts, stops)


def _decoder_type(tokenizer: HuggingFaceTokenizer) -> str | None:
    return (tokenizer.spec.get("decoder") or {}).get("type")
