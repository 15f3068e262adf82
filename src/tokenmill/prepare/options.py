"""The options of `preprocess`. A field here is an argument in Python and a flag of the command.

`tokenmill --help` imports this module, so it imports nothing heavy.
"""

from __future__ import annotations

from argparse import BooleanOptionalAction
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenmill.core.options import Filter, option
from tokenmill.readers.options import ReadOptions

_DOCUMENTS = "from records to documents"


class Progress(NamedTuple):
    """How far a build has come, what an interrupted one did included."""

    bytes_read: int
    total_bytes: int | None  # None if an input is a stream.
    documents: int
    tokens: int


@dataclass(frozen=True, kw_only=True)
class ContentOptions(ReadOptions):
    """Those that decide what a build writes. The manifest lists the ones set, in this order."""

    json_keys: str | Sequence[str] | None = option(
        None, "keys or columns (default: text)", nargs="+", metavar="KEY"
    )
    prompt_key: str | Sequence[str] | None = option(
        None,
        "put these keys' texts first, without loss",
        group=_DOCUMENTS,
        nargs="+",
        metavar="KEY",
    )
    chat: bool = option(False, "the key (default: messages) holds conversations", group=_DOCUMENTS)
    chat_template: str | None = option(
        None, "Jinja, in place of the tokenizer's template", group=_DOCUMENTS, metavar="FILE"
    )
    chat_variables: Mapping[str, Any] | Sequence[str] | None = option(
        None,
        "for the template, such as enable_thinking=false",
        group=_DOCUMENTS,
        flag="--chat-variable",
        action="append",
        metavar="NAME=VALUE",
    )
    chat_date: str | None = option(
        None, "what the template takes for today", group=_DOCUMENTS, metavar="YYYY-MM-DD"
    )
    preset: str | None = option(
        None, "one of GLM's readers, such as wudao, pile or keys", group=_DOCUMENTS, metavar="NAME"
    )
    curated: Any = option(  # noqa: RUF009
        None, "only what this curation kept, with its cleaning", group=_DOCUMENTS, metavar="DIR"
    )
    where: str | Sequence[str] | None = option(
        None,
        "keep the records that meet each of these, such as 'score >= 3'",
        group=_DOCUMENTS,
        action="append",
        metavar="'KEY OP VALUE'",
    )
    filter: str | Filter | Sequence[str | Filter] | None = option(  # noqa: RUF009
        None,
        "keep what each accepts: english, MODULE:FUNCTION or FILE.py:FUNCTION",
        group=_DOCUMENTS,
        action="append",
        metavar="NAME",
    )
    split_sentences: bool = option(
        False, "a sequence per sentence, by NLTK's Punkt", group=_DOCUMENTS
    )
    keep_newlines: bool = option(False, "keep the white space between sentences", group=_DOCUMENTS)
    lang: str = option("english", "Punkt's language (default: english)", group=_DOCUMENTS)
    presplit_sentences: bool = option(False, "a sequence per line of the text", group=_DOCUMENTS)
    prepend_bos: bool = option(False, "start each document with the begin token")
    append_eod: bool = option(False, "end each document with the end token")
    eod_token: str | None = option(
        None, "the end token, if not the tokenizer's own", metavar="TOKEN"
    )
    apply_template: bool = False  # The command sets it with --tokenizer-type.
    literal_special_tokens: bool | None = option(
        None,
        "tokenize a spelled-out special token as ordinary text (default: only for GLM's)",
        action=BooleanOptionalAction,
    )
    on_bad_record: str = option(
        "fail", "stop (the default), or skip and count", choices=["fail", "skip"]
    )
    shard_tokens: int | None = option(
        None, "start a new shard after N tokens", type=int, metavar="N"
    )


@dataclass(frozen=True, kw_only=True)
class BuildOptions(ContentOptions):
    """With those that only decide how it runs."""

    # The tokenizer's fingerprint covers these.
    add_tokens: str | Sequence[str] | None = option(
        None, "special tokens to add, such as a template's", nargs="+", metavar="TOKEN"
    )
    workers: int | None = option(
        None, "threads (default: enough for every core)", type=int, metavar="N"
    )
    engine: str = option(
        "auto", "auto (the default) is faster, with the same ids", choices=["auto", "reference"]
    )
    ray_address: str | None = option(
        None, "build on Ray: HOST:PORT, auto, or local", metavar="ADDRESS"
    )
    append: bool = option(False, "add to an existing corpus", flag="--append-to-corpus")
    overwrite: bool = option(False, "replace a corpus that exists")
    progress: Callable[[Progress], None] | None = None
