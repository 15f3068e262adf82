"""`merge` and `convert`: stored documents, copied into one corpus of today's format."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.documents import Documents
from tokenmill.corpus.index import dtype_for
from tokenmill.corpus.writer import CorpusWriter
from tokenmill.jobs.journal import StampedInput
from tokenmill.prepare.calls import Call
from tokenmill.prepare.conversations.formats import ChatFormat
from tokenmill.prepare.destination import claim
from tokenmill.prepare.stored import Source, find_sources
from tokenmill.tokenizers.base import Tokenizer, require_same_tokenizer
from tokenmill.tokenizers.loading import load_tokenizer

_log = logging.getLogger(__name__)
_THE_OUTPUT = "the output"  # Stands for the stamp of a source that the call itself replaces.


def merge(
    corpora: StrPath | Corpus | Sequence[StrPath | Corpus],
    output_prefix: StrPath,
    *,
    tokenizer: StrPath | Tokenizer | None = None,
    shard_tokens: int | None = None,
    overwrite: bool = False,
) -> Corpus:
    """Join corpora, splits or folders of corpora, in order, into the corpus `output_prefix`.

    `tokenizer` is for sources that record none. The same call again finds the result up to date.
    """
    if shard_tokens is not None:
        require_whole(1, shard_tokens=shard_tokens)
    path = os.fspath(output_prefix)
    named = [corpora] if isinstance(corpora, str | os.PathLike | Corpus) else list(corpora)
    given = None if tokenizer is None else load_tokenizer(tokenizer)
    with claim(path, [path], overwrite=overwrite) as destination:
        sources = find_sources(named, path)
        call = _call(sources, path, given, shard_tokens)
        done = destination.just_completed(call)
        if not overwrite:
            done = destination.holds(call)
        elif any(each.stamp == _THE_OUTPUT for each in call.inputs):
            with suppress(ConfigError):  # Merging into the result again would double documents.
                done = destination.holds(call)
        if done:
            _log.info("%s is up to date.", path)
            return Corpus(path)
        chosen = _tokenizer(sources, given)
        dtype = dtype_for(given.vocab_size) if given else _dtype(sources, chosen)
        if any(source.has_modes for source in sources):  # An image's bytes fit no narrower type.
            dtype = np.result_type(dtype, *(s.dtype for s in sources if s.has_modes))
        destination.begin(call, sharded=shard_tokens is not None)
        try:
            stage = destination.journal.stage(0)
            with closing(CorpusWriter(stage, dtype, shard_tokens=shard_tokens)) as writer:
                _copy(sources, writer, chosen, call)
        except BaseException:
            with suppress(OSError):
                destination.journal.remove()
            raise
        destination.commit()
        return Corpus(path)


def convert(
    source: StrPath,
    output_prefix: StrPath,
    *,
    tokenizer: StrPath | Tokenizer | None = None,
    shard_tokens: int | None = None,
    overwrite: bool = False,
) -> Corpus:
    """Make a corpus of any Megatron pair, or of GLM's `.lazy` or `.scatter` folder.

    `tokenizer` is the one that made the ids, or that is to encode a folder of raw text.
    """
    return merge(
        source, output_prefix, tokenizer=tokenizer, shard_tokens=shard_tokens, overwrite=overwrite
    )


def _call(
    sources: list[Source], output: str, tokenizer: Tokenizer | None, shard_tokens: int | None
) -> Call:
    def stamp(source: Source) -> str:
        same = os.path.realpath(f"{source.path}.json") == os.path.realpath(f"{output}.json")
        return _THE_OUTPUT if same and source.whole else source.stamp()

    return Call(
        [StampedInput(remote.absolute(source.path), stamp(source)) for source in sources],
        {} if shard_tokens is None else {"shard_tokens": shard_tokens},
        tokenizer.fingerprint if tokenizer else None,
        command="merge",
    )


def _tokenizer(sources: list[Source], given: Tokenizer | None) -> Tokenizer | None:
    known = [s.corpus for s in sources if s.corpus is not None and s.corpus.tokenizer_fingerprint]
    if not known:
        return given
    named = [("--tokenizer", given.fingerprint)] if given else []
    recorded = [(corpus.path, corpus.tokenizer_fingerprint) for corpus in known]
    require_same_tokenizer([*named, *recorded], "Build all corpora with one tokenizer")
    if given is None and len(known) < len(sources):
        _log.warning("Taking the tokenizer of %s for the sources that record none.", known[0].path)
    return given or known[0].tokenizer


def _dtype(sources: list[Source], tokenizer: Tokenizer | None) -> np.dtype[Any]:
    first = sources[0]
    other = next((source for source in sources if source.dtype != first.dtype), None)
    if other is None:
        return first.dtype
    if tokenizer is None:
        raise DataError(
            f"{first.path} holds {first.dtype.name} and {other.path} holds {other.dtype.name}, so "
            "different tokenizers may have made them. If one made both, name it with --tokenizer."
        )
    return dtype_for(tokenizer.vocab_size)


def _copy(
    sources: list[Source], writer: CorpusWriter, tokenizer: Tokenizer | None, call: Call
) -> None:
    special_ids = _end_token(sources)
    masks, modes = any(s.has_mask for s in sources), any(s.has_modes for s in sources)
    for source in sources:
        for run, origin in source.runs(tokenizer):
            _check_ids(run, source, tokenizer)
            run = replace(run, tokens=run.tokens.astype(writer.dtype, copy=False))
            if masks and run.mask is None:
                run = replace(run, mask=np.ones(len(run.tokens), np.uint8))
            if modes and run.modes is None:
                run = replace(run, modes=np.zeros(len(run.lengths), np.int8))
            writer.add(run, origin)
    if writer.documents == 0:
        raise DataError(f"There are no documents in {sources[0].path}. Check the input.")
    manifests = [s.manifest for s in sources]
    counts = sum((Counter(s.manifest.counts) for s in sources if s.manifest and s.whole), Counter())
    framings = [manifest.framing if manifest else None for manifest in manifests]
    agreed = all(framing == framings[0] for framing in framings)
    if not agreed and None not in framings:
        _log.warning("The corpora were built with different begin and end tokens.")
    writer.finish(
        tokenizer,
        special_ids=special_ids,
        build=msgspec.to_builtins(call) | _chat_of(sources),
        counts=dict(sorted(counts.items())),
        framing=framings[0] if agreed else None,
    )


def _chat_of(sources: list[Source]) -> dict[str, Any]:
    """The first chat format among them, spelled out, since the tokenizer may be another's."""
    corpora = [source.corpus for source in sources if source.corpus is not None]
    chats = [(each, chat) for each in corpora if (chat := ChatFormat.of_corpus(each))]
    if not chats:
        return {}
    first, chat = chats[0]
    if other := next((each for each, its in chats if its != chat), None):
        _log.warning(
            "%s and %s have different chat templates. An export will have the first.",
            first.path,
            other.path,
        )
    options = {"chat_templates": chat.templates, "chat_variables": chat.variables}
    return {"chat": {"chat": True, **options}}


def _end_token(sources: list[Source]) -> dict[str, int]:
    """The one special id that a build may choose."""
    known = [s.corpus for s in sources if s.corpus is not None and "eod" in s.corpus.special_ids]
    for corpus in known:
        if (eod := corpus.special_ids["eod"]) != (first := known[0].special_ids["eod"]):
            raise DataError(
                f"The end-of-document id is {first} in {known[0].path} and {eod} in {corpus.path}. "
                "Build all corpora with one --eod-token."
            )
    return {"eod": known[0].special_ids["eod"]} if known else {}


def _check_ids(run: Documents, source: Source, tokenizer: Tokenizer | None) -> None:
    ids = run.tokens[run.is_text]
    for value in (int(ids.min()), int(ids.max())) if ids.size else ():
        if value < 0:
            raise DataError(f"{source.path} holds the negative id {value}. Copy it again.")
        if tokenizer and value >= tokenizer.vocab_size:
            raise DataError(
                f"{source.path} holds id {value}, and the tokenizer has 0 to "
                f"{tokenizer.vocab_size - 1}. Name the tokenizer that made it."
            )
