"""What a run says of its corpora, where its figures alone would mislead."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import numpy as np

from tokenmill.corpus.corpus import Corpus
from tokenmill.objectives.base import Objective
from tokenmill.objectives.causal import Causal
from tokenmill.objectives.cloze import Cloze
from tokenmill.objectives.masked import MaskedLM
from tokenmill.objectives.spans import SpanCorruption

_DOCUMENTS_AT_ONCE = 1 << 20
_TOKENS_AT_ONCE = 1 << 20
_SHOWN = 8


def has_targets(corpus: Corpus) -> bool:
    """Whether any token has loss. It reads the mask only as far as the first."""
    for start in range(0, corpus.num_tokens, _TOKENS_AT_ONCE):
        stop = min(start + _TOKENS_AT_ONCE, corpus.num_tokens)
        mask = corpus.read_mask(np.array([start]), np.array([stop]))
        if mask is None or mask.any():
            return True
    return False


def cut_conversations(
    corpora: Sequence[Corpus],
    objective: Objective,
    *,
    use: str,
    key: str,
    is_megatron: bool = False,
) -> list[str]:
    """A warning, if rows part some answers from their prompts. `key` sets the rows' length."""
    masked = [corpus for corpus in corpora if corpus.store.has_mask]
    length = objective.settings()["seq_length"]
    room = objective.room if isinstance(objective, Cloze) else length
    longer = longest = 0
    for corpus in masked:
        for first in range(0, len(corpus), _DOCUMENTS_AT_ONCE):
            documents = np.arange(first, min(first + _DOCUMENTS_AT_ONCE, len(corpus)) + 1)
            lengths = np.diff(corpus.token_offsets(documents))
            longer, longest = longer + int((lengths > room).sum()), max(longest, int(lengths.max()))
    total = f"of the {sum(map(len, masked)):,} conversations for {use}"
    too_long = f"are longer than a row of {length:,} tokens"
    effect = "A row then has an answer without its prompt, or a prompt without loss."
    raise_it = f"raise {key} to {longest + length - room:,}"
    if isinstance(objective, Causal) and objective.drop_long:
        line = f"{longer:,} {total} are left out: they {too_long}. For all to fit, {raise_it}."
        return [line] if longer else []
    if isinstance(objective, MaskedLM | SpanCorruption):
        line = (
            f"{type(objective).__name__} ignores the loss mask {total}, and masks all their text."
        )
        return [line] if masked else []
    if not (isinstance(objective, Causal) and objective.packing == "stream" and masked):
        effect = "Each loses its start." if isinstance(objective, Cloze) else effect
        line = f"{longer:,} {total} are cut: they {too_long}. {effect} For all to fit, {raise_it}."
        return [line] if longer else []
    fix = "To cut none, set data.packing=whole"
    fix += " and data.order=tokenmill" if is_megatron else ""
    fix += f", and {raise_it}." if longer else "."
    if is_megatron:  # It lays the documents out anew in each epoch.
        cut = f"{longer:,} {total} {too_long} and are cut, as is any other in which a row ends"
        return [f"{cut}. {effect} {fix}"]
    if not (count := sum(objective.report(corpus)["cut_documents"] for corpus in masked)):
        return []
    return [
        f"{count:,} {total} are cut where a row ends, and {longer:,} {too_long}. {effect} {fix}"
    ]


def tail_splits(splits: Sequence[Corpus], use: str) -> list[str]:
    """A warning, if some of these unshuffled `splits` miss inputs of their corpus."""
    found = []
    for split in splits:
        inputs = split.store.manifest.inputs if split.store.manifest else []
        edges = [*(entry.first_document for entry in inputs), split.store.num_documents]
        spans = zip(inputs, edges, edges[1:], strict=False)
        filled = [(entry.path, start, stop) for entry, start, stop in spans if start < stop]
        first, last = split.documents[0], split.documents[-1]
        own = [path for path, start, stop in filled if start <= last and first < stop]
        if len(own) < len(filled):
            names = _some([path or "an unknown file" for path in own])
            corpus = os.path.basename(split.path)
            found.append(f"{len(own):,} of the {len(filled):,} inputs of {corpus} ({names})")
    if not found:
        return []
    return [
        f"data.split takes the last documents for {use}, which so comes from only {_some(found)}. "
        "To draw it from all inputs, set data.shuffle_split=true in a new run."
    ]


def describe_passes(passes: Mapping[str, float]) -> str:
    """The most repeated corpus comes first."""
    ranked = sorted(passes.items(), key=lambda entry: -entry[1])
    return _some([f"{name} {x:,.0f}" if x >= 100 else f"{name} {x:.3g}" for name, x in ranked])


def _some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _SHOWN:,} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + more
