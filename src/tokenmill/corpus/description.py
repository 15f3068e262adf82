"""A corpus, or one of its documents, as plain values that JSON can hold."""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.core.arrays import Ints
from tokenmill.core.errors import ConfigError, TokenmillError
from tokenmill.corpus.view import CorpusView
from tokenmill.tokenizers.base import Tokenizer

_log = logging.getLogger(__name__)
_SAMPLE_TOKENS = 48


def describe_corpus(corpus: CorpusView) -> dict[str, Any]:
    store, manifest = corpus.store, corpus.store.manifest
    sequences, lengths = _lengths(corpus)
    tokenizer = _decoder(corpus)
    samples = sorted({0, len(corpus) // 2, len(corpus) - 1}) if len(corpus) else []
    return {
        "path": corpus.path,
        "format_version": manifest.version if manifest else None,
        "fingerprint": corpus.fingerprint,
        "documents": len(corpus),
        "sequences": sequences,
        "tokens": corpus.num_tokens,
        "dtype": corpus.dtype.name,
        "bytes": sum(len(file) for shard in store.shards for file in shard.files.values()),
        "shards": len(store.shards),
        "loss_mask": store.has_mask,
        "multimodal": store.has_modes,
        "pairs": [shard.prefix for shard in store.shards],
        "vocab_size": corpus.vocab_size,
        "special_ids": corpus.special_ids,
        "tokenizer_fingerprint": corpus.tokenizer_fingerprint,
        "inputs": list(_inputs(corpus)),
        "options": manifest.build.get("options", {}) if manifest else {},
        "counts": dict(manifest.counts) if manifest else {},
        "lengths": lengths,
        "samples": [_document(corpus, number, tokenizer, _SAMPLE_TOKENS) for number in samples],
    }


def describe_document(corpus: CorpusView, document: int) -> dict[str, Any]:
    if not -len(corpus) <= document < len(corpus):
        raise ConfigError(
            f"{corpus.name} has {len(corpus):,} documents, numbered from 0, so none is {document}. "
            "Name one of those."
        )
    return _document(corpus, int(document) % len(corpus), _decoder(corpus), corpus.num_tokens)


def _decoder(corpus: CorpusView) -> Tokenizer | None:
    try:
        return corpus.tokenizer
    except TokenmillError as error:
        _log.warning("Showing ids in place of text. %s", error)
        return None


def _document(
    corpus: CorpusView, number: int, tokenizer: Tokenizer | None, max_tokens: int
) -> dict[str, Any]:
    offsets = corpus.token_offsets(number + np.arange(2))
    span = offsets[:1], np.minimum(offsets[1:], offsets[0] + max_tokens)
    ids, mask, origin = corpus.read(*span), corpus.read_mask(*span), corpus.origin(number)
    text = None
    if tokenizer and ((ids < 0) | (ids >= tokenizer.vocab_size)).any():
        _log.warning("Document %d has ids outside the vocabulary. Run `tokenmill verify`.", number)
    elif tokenizer:
        text = tokenizer.decode(ids)
    return {
        "document": number,
        "path": origin.path if origin else None,
        "line": origin.line if origin else None,
        "tokens": int(offsets[1] - offsets[0]),
        "text": text,
        "ids": ids.tolist(),
        "loss_mask": None if mask is None else mask.tolist(),
        "modes": corpus.modes(number),
    }


def _inputs(corpus: CorpusView) -> Iterator[dict[str, Any]]:
    entries = corpus.store.manifest.inputs if corpus.store.manifest else []
    own = corpus.documents if isinstance(corpus.documents, range) else np.sort(corpus.documents)
    edges = [*(bisect_left(own, entry.first_document) for entry in entries), len(own)]
    for entry, (start, stop) in zip(entries, pairwise(edges), strict=True):
        if stop > start:
            yield {"path": entry.path, "documents": stop - start}


def _sizes(corpus: CorpusView) -> Iterator[tuple[Ints, Ints]]:
    """The tokens and the sequences in each of the corpus's documents, run by run."""
    own = corpus.documents if isinstance(corpus.documents, range) else np.sort(corpus.documents)
    first = 0
    for run in corpus.store.runs(tokens=False):
        start, stop = bisect_left(own, first), bisect_left(own, first + len(run))
        if start == len(own):
            return
        if stop > start:
            if isinstance(own, range):  # NumPy would read a range one integer at a time.
                part = np.arange(start, stop) + (own.start - first)
            else:
                part = own[start:stop] - first
            yield np.diff(run.token_offsets)[part], run.sequence_counts[part]
        first += len(run)


def _lengths(corpus: CorpusView) -> tuple[int, dict[str, Any]]:
    """The number of sequences, and the documents' lengths in bins that double in width."""
    bins = np.zeros(65, np.int64)
    sequences, shortest, longest = 0, corpus.num_tokens, 0
    for lengths, sequence_counts in _sizes(corpus):
        bins += np.bincount(np.frexp(lengths)[1], minlength=len(bins))
        sequences += int(sequence_counts.sum())
        shortest, longest = min(shortest, int(lengths.min())), max(longest, int(lengths.max()))
    histogram = [
        {"min": 2**bits // 2, "max": 2**bits - 1, "documents": int(bins[bits])}
        for bits in range(shortest.bit_length(), longest.bit_length() + 1)
    ]
    mean = corpus.num_tokens / max(len(corpus), 1)
    return sequences, {"min": shortest, "mean": mean, "max": longest, "histogram": histogram}
