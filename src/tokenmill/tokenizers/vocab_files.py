"""GPT-2's `vocab.json` and `merges.txt`, and BERT's `vocab.txt`, as a `tokenizer.json`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.core.errors import DataError
from tokenmill.core.files import StrPath, read_json, storage_errors
from tokenmill.core.text import excerpt
from tokenmill.tokenizers.base import named_in
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# The character that spells each byte. Those that do not print move to U+0100 and up.
_HIDDEN = [*range(33), *range(127, 161), 173]
BYTE_SPELLINGS = "".join(chr(256 + _HIDDEN.index(n) if n in _HIDDEN else n) for n in range(256))
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
_USUAL_NAMES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


def read_text(path: StrPath) -> str:
    with storage_errors(path):
        content = Path(path).read_bytes()
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n")


def read_lines(path: StrPath) -> list[str]:
    """Lines end at LF or CRLF only: vocabularies hold the other line separators as tokens."""
    return read_text(path).removesuffix("\n").split("\n")


def assembled(
    source: StrPath, specials: list[str], config: dict[str, Any], **parts: Any
) -> HuggingFaceTokenizer:
    vocab = parts["model"]["vocab"]
    flags = dict.fromkeys(_FLAGS, False)
    added = [
        {"id": vocab[token], "content": token, **flags, "special": True}
        for token in specials
        if token in vocab
    ]
    spec = {"version": "1.0", "added_tokens": added, **parts}
    return HuggingFaceTokenizer(msgspec.json.encode(spec), config, str(source))


def byte_level_bpe(vocab_file: StrPath, merge_file: StrPath) -> HuggingFaceTokenizer:
    vocab = read_json(vocab_file)
    if not isinstance(vocab, dict) or set(map(type, vocab.values())) != {int}:
        raise DataError(f"{vocab_file} does not map tokens to ids. Name GPT-2's `vocab.json`.")
    merges = []
    for number, line in enumerate(read_lines(merge_file), 1):
        if not line or (number == 1 and line.startswith("#version")):
            continue
        left, _, right = line.partition(" ")
        if left not in vocab or right not in vocab or left + right not in vocab:
            raise DataError(
                f"{merge_file}, line {number}: {excerpt(line)} is not two tokens of {vocab_file} "
                "that join into a third. Name the two files of one tokenizer."
            )
        merges.append(line)
    return assembled(
        vocab_file,
        ["<|endoftext|>"],
        {},
        pre_tokenizer=BYTE_LEVEL,
        decoder=BYTE_LEVEL,
        model={"type": "BPE", "vocab": vocab, "merges": merges},
    )


def wordpiece(vocab_file: StrPath, *, lowercase: bool | None = None) -> HuggingFaceTokenizer:
    """Unless told, text is lower-cased when the vocabulary has no capital letter of its own."""
    vocab = {line.rstrip(): number for number, line in enumerate(read_lines(vocab_file))}
    if "[UNK]" not in vocab:
        raise DataError(f"{vocab_file} has no line [UNK]. Name a WordPiece `vocab.txt`.")
    if lowercase is None:
        lowercase = all(token == token.lower() for token in vocab if token[:1] not in "[<")
    template = None
    if "[CLS]" in vocab and "[SEP]" in vocab:
        ends = {"cls": ["[CLS]", vocab["[CLS]"]], "sep": ["[SEP]", vocab["[SEP]"]]}
        template = {"type": "BertProcessing", **ends}
    return assembled(
        vocab_file,
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
        {"do_lower_case": lowercase},
        normalizer={
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": lowercase,
        },
        pre_tokenizer={"type": "BertPreTokenizer"},
        post_processor=template,
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
        model={
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocab,
        },
    )


def _with_added(base: HuggingFaceTokenizer, added: list[dict[str, Any]]) -> HuggingFaceTokenizer:
    content = msgspec.json.encode(base.spec | {"added_tokens": added})
    return HuggingFaceTokenizer(content, base.config, base.source)


def with_special_tokens(base: HuggingFaceTokenizer, tokens: Sequence[str]) -> HuggingFaceTokenizer:
    """Tokens that the vocabulary lacks are numbered after it."""
    if not tokens:
        return base
    from tokenmill.tokenizers.extended import numbered

    added = {token["content"]: token for token in base.added}
    for token, number in numbered(base, list(tokens)):
        new = {"id": number, "content": token, **dict.fromkeys(_FLAGS, False)}
        added[token] = added.get(token, new) | {"special": True}
    return _with_added(base, sorted(added.values(), key=lambda token: token["id"]))


def with_tokens_of_config(base: HuggingFaceTokenizer) -> HuggingFaceTokenizer:
    """With the tokens that only its `tokenizer_config.json` has, numbered as in transformers."""
    config, named = base.config, named_in(base.config)
    try:
        listed = config.get("added_tokens_decoder") or {}
        entries = [listed[key] for key in sorted(listed, key=int)]
        specials = [*(named.pop(name) for name in _USUAL_NAMES if name in named), *named.values()]
        for group in ("additional_special_tokens", "extra_special_tokens"):
            tokens = config[group] if isinstance(config.get(group), list) else []
            specials += [{"content": x} if isinstance(x, str) else x for x in tokens]
        spellings = {entry["content"] for entry in specials}
        new: dict[str, dict[str, Any]] = {}
        if "tokenizer_class" not in config:  # Not transformers' file: a name adds nothing there.
            specials = [x for x in specials if base.token_to_id(x["content"]) is None]
        for entry in [*entries, *specials]:
            new.setdefault(entry["content"], entry)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(
            f"The config beside {base.source} has a malformed added token ({error!r}). Restore it."
        ) from None
    known = {"", *(token["content"] for token in base.added)}
    if not (missing := [token for token in new if token not in known]):
        return base
    from tokenmill.tokenizers.extended import numbered

    added = [
        _added_token(new[token], number, token in spellings)
        for token, number in numbered(base, missing)
    ]
    added = sorted([*base.added, *added], key=lambda token: token["id"])
    return HuggingFaceTokenizer(with_parts(base, added_tokens=added), config, base.source)


def with_parts(base: HuggingFaceTokenizer, **parts: Any) -> bytes:
    """Its `tokenizer.json` with `parts` replaced. The others keep their digits."""
    return msgspec.json.encode(
        msgspec.json.decode(base.content, type=dict[str, msgspec.Raw]) | parts
    )


def _added_token(entry: dict[str, Any], number: int, named: bool) -> dict[str, Any]:
    special = named or entry.get("special", False)
    flags = {flag: entry.get(flag, flag == "normalized" and not special) for flag in _FLAGS}
    return {"id": number, "content": entry["content"], **flags, "special": special}


def without_special_tokens(base: HuggingFaceTokenizer) -> HuggingFaceTokenizer | None:
    """Takes their spellings as text. None if it has other added tokens, whose ids could move."""
    if not all(token.get("special") for token in base.added):
        return None
    return _with_added(base, []) if base.added else base


def configured(plain: HuggingFaceTokenizer, config: dict[str, Any]) -> HuggingFaceTokenizer:
    """A tokenizer of vocabulary files, with what the `tokenizer_config.json` beside them adds."""
    if not config:
        return plain
    spec = dict(plain.spec)
    try:
        spec["added_tokens"] = added = _added_tokens(plain, config)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(
            f"The config beside {plain.source} has a malformed added token ({error!r}). Restore it."
        ) from None
    if normalizer := spec.get("normalizer"):
        spec["normalizer"] = normalizer | {
            "strip_accents": config.get("strip_accents"),
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
        }
    elif config.get("add_prefix_space"):
        spec["pre_tokenizer"] = spec["pre_tokenizer"] | {"add_prefix_space": True}
    if not spec.get("post_processor") and (
        config.get("add_bos_token") or config.get("add_eos_token")
    ):
        # As in transformers, the config's template counts only where no tokenizer.json has a say.
        bare = HuggingFaceTokenizer(msgspec.json.encode(spec), config, plain.source)
        spec["post_processor"] = post_processor(bare, *bare.configured_template())
    tokenizer = HuggingFaceTokenizer(
        msgspec.json.encode(spec), {**config, **plain.config}, plain.source
    )
    for token in added:
        if tokenizer.token_to_id(token["content"]) != token["id"]:
            raise DataError(
                f"The config beside {plain.source} gives {excerpt(token['content'])} the id "
                f"{token['id']}, which does not continue that vocabulary. Name a `tokenizer.json`."
            )
    return tokenizer


def post_processor(
    tokenizer: HuggingFaceTokenizer, before: Sequence[int], after: Sequence[int]
) -> dict[str, Any] | None:
    """The part of a `tokenizer.json` that puts these ids around each text."""
    if not (before or after):
        return None
    spellings = {n: tokenizer.reference().id_to_token(n) for n in (*before, *after)}
    tokens = {
        spellings[n]: {"id": spellings[n], "ids": [n], "tokens": [spellings[n]]} for n in spellings
    }
    head, tail = (
        [{"SpecialToken": {"id": spellings[n], "type_id": 0}} for n in ids]
        for ids in (before, after)
    )
    first, second = ([*head, {"Sequence": {"id": name, "type_id": 0}}, *tail] for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": first,
        "pair": first + second,
        "special_tokens": tokens,
    }


def _added_tokens(plain: HuggingFaceTokenizer, config: dict[str, Any]) -> list[dict[str, Any]]:
    named = [value for key, value in config.items() if key.endswith("_token")]
    named += config.get("additional_special_tokens") or []
    entries = [{"content": each} if isinstance(each, str) else each for each in named]
    specials = {entry["content"]: entry for entry in entries if isinstance(entry, dict)}
    tokens = {token["content"]: token for token in plain.added}
    for content, entry in specials.items():
        if (number := plain.token_to_id(content)) is not None:
            tokens[content] = {**entry, "id": number}
    for key, entry in config.get("added_tokens_decoder", {}).items():
        tokens[entry["content"]] = {**specials.get(entry["content"], {}), **entry, "id": int(key)}
    added = [_added_token(x, x["id"], content in specials) for content, x in tokens.items()]
    return sorted(added, key=lambda token: token["id"])
