"""The benchmark items that a run had trained on by a step.

They match as in `curate --against`, by n-grams of words whatever their case and punctuation, which
an index of tokens cannot answer. So the corpora are spelled out and read once.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from tokenmill.core.arrays import Bytes, Ints, offsets_of
from tokenmill.core.errors import ConfigError
from tokenmill.core.files import StrPath
from tokenmill.core.utf8 import Utf8Texts
from tokenmill.corpus.corpus import Corpus
from tokenmill.corpus.documents import run_edges
from tokenmill.corpus.verification import checked_runs
from tokenmill.curation.contamination import Benchmarks, CommonGrams, GramFinder
from tokenmill.curation.criteria import DEFAULTS
from tokenmill.curation.words import Words, word_ranges
from tokenmill.order.windows import merged
from tokenmill.retrieval.lexicon import TokenLexicon, special_tokens
from tokenmill.retrieval.searching import add_steps, is_run
from tokenmill.runs.tracing import RunData
from tokenmill.tokenizers.spelling import token_bytes

_log = logging.getLogger(__name__)
_TOKENS_AT_ONCE = 1 << 19


def find_contamination(
    run_dir: StrPath,
    against: StrPath | Sequence[StrPath],
    *,
    step: int | None = None,
    keys: Sequence[str] | None = None,
) -> dict[str, Any]:
    """What `tokenmill search RUN --against --json` prints: the `items` of benchmark files that the
    run had trained on by `step`, each with its `first_step` and its `hits`.

    `in_data` counts the items that are in the run's corpora at all, `unsure` the others that could
    not be ruled out, and `total` all.
    """
    if not is_run(run_dir):
        raise ConfigError(
            f"{run_dir} is not a run folder. Give the --run-dir of a run; for text that is yet to "
            "be trained on, use `tokenmill curate --against`."
        )
    run, benchmarks = RunData(run_dir), Benchmarks(against, keys, DEFAULTS)
    counter = CommonGrams(
        len(benchmarks.finder.grams.grams), DEFAULTS["contamination.max_documents"]
    )
    until, lexicons = run.last_step(step), [_lexicon_of(corpus) for corpus in run.corpora]
    found = [
        list(_matches(corpus, lexicon, benchmarks, counter))
        for corpus, lexicon in zip(run.corpora, lexicons, strict=True)
    ]
    hits: dict[int, list[dict[str, Any]]] = {}
    for corpus, own in zip(run.corpora, found, strict=True):
        rows: list[dict[str, Any]] = []
        for document, grams, starts, stops in own:
            rare = ~counter.common[grams]
            items, counts = benchmarks.items_of(grams[rare], len(benchmarks.items))
            starts, stops = starts[rare].repeat(counts), stops[rare].repeat(counts)
            path, line = corpus.origin(document) or (None, None)
            for item in np.unique(items).tolist():
                for start, stop in zip(*_joined(starts, stops, items == item), strict=True):
                    place = {"document": document, "start": start, "stop": stop}
                    rows.append({"corpus": corpus.path, **place, "path": path, "line": line})
                    hits.setdefault(item, []).append(rows[-1])
        if rows:
            add_steps(run, corpus, rows, step)
    seen = []
    for number, rows in sorted(hits.items()):
        if firsts := [row["steps"][0] for row in rows if row["steps"]]:
            item = benchmarks.items[number]
            facts = {"path": item.path, "line": item.line, "text": max(item.texts, key=len)}
            seen.append(facts | {"first_step": min(firsts), "hits": rows})
    unsure = _unsure(benchmarks, counter, run.corpora, set(hits))
    totals = {"total": len(benchmarks.items), "in_data": len(hits), "unsure": unsure}
    return {"step": until, **totals, "items": seen}


def _unsure(
    benchmarks: Benchmarks, counter: CommonGrams, corpora: list[Corpus], found: set[int]
) -> int:
    """Warns of the items that were not found and may still be there, and counts them."""
    items, limit = benchmarks.items, DEFAULTS["contamination.max_documents"]
    common = benchmarks.items_of(np.flatnonzero(counter.common), len(items))[0].tolist()
    words = [re.sub(r"[\W_]+", " ", " ".join(item.texts)) for item in items]
    lost: set[int] = set()
    for tokenizer in {
        corpus.tokenizer_fingerprint: corpus.tokenizer for corpus in corpora
    }.values():
        if tokenizer and (unknown := tokenizer.special_ids.get("unk")) is not None:
            lost |= {n for n, ids in enumerate(tokenizer.encode_batch(words)) if unknown in ids}
    causes = {
        f"match only by words that more than {limit} different documents have": set(common),
        "have words that the tokenizer has no tokens for": lost,
    }
    for cause, numbers in causes.items():
        if rest := numbers - found:
            first = items[min(rest)]
            _log.warning("%d items %s. The first is %s:%d.", len(rest), cause, *first[:2])
    if benchmarks.unusable:
        _log.warning("%d items have too few words to be looked for.", benchmarks.unusable)
    return min(len({*common, *lost} - found) + benchmarks.unusable, len(items) - len(found))


def _lexicon_of(corpus: Corpus) -> TokenLexicon:
    if corpus.tokenizer is None or (spellings := token_bytes(corpus.tokenizer)) is None:
        raise ConfigError(
            f"{corpus.name} records no tokenizer that spells text. Record one with `tokenmill "
            "convert --tokenizer`, under the same name."
        )
    for number in special_tokens(corpus.tokenizer, spellings):
        spellings[number] = b" "  # The unknown token mostly stands for a mark between words.
    return TokenLexicon(corpus.tokenizer, spellings)


def _joined(starts: Ints, stops: Ints, chosen: Any) -> tuple[list[int], list[int]]:
    first, last = merged(starts[chosen], stops[chosen], touching=True)
    return first.tolist(), last.tolist()


def _matches(
    corpus: Corpus, lexicon: TokenLexicon, benchmarks: Benchmarks, counter: CommonGrams
) -> Iterator[tuple[int, Ints, Ints, Ints]]:
    """A document, the grams in it, and the tokens at which each starts and stops."""
    done, finder = 0, benchmarks.finder
    for whole, _ in checked_runs(corpus):
        for first, stop in run_edges(whole.token_offsets, _TOKENS_AT_ONCE):
            run = whole.part(first, stop)
            spelled, offsets = lexicon.spell(run.tokens)
            texts = [_text(spelled[a:b]) for a, b in pairwise(offsets[run.token_offsets].tolist())]
            grams, counts = finder.find(words := Words.of(Utf8Texts.of(texts)))
            bounds = offsets_of(counts)
            for number in np.flatnonzero(counts).tolist():
                own = grams[bounds[number] : bounds[number + 1]]
                low, high = words.offsets[number : number + 2]
                counter.add(own, np.full(len(own), _likeness(texts[number]), np.uint64))
                if not counter.common[own].all():
                    found, firsts, lasts = _places(words, low, high, finder)
                    begins, ends = word_ranges(texts[number])
                    edges = offsets[run.token_offsets[number] : run.token_offsets[number + 1] + 1]
                    starts = np.searchsorted(edges - edges[0], begins[firsts], side="right") - 1
                    stops = np.searchsorted(edges - edges[0], ends[lasts])
                    yield done + first + number, found, starts, stops
        done += len(whole)


def _likeness(text: str) -> int:
    """In its upper half, two values of MinHash, which near copies of one page mostly share."""
    signature = Words.of(Utf8Texts.of([text])).signatures(DEFAULTS["near.words"])[0, :2]
    return int(signature.view("<u4")[0]) << 32 or xxhash.xxh3_64_intdigest(text.encode())


def _text(spelled: Bytes) -> str:
    """Of the same length in bytes: each one that is not UTF-8 becomes a question mark."""
    return spelled.tobytes().decode(errors="surrogateescape").encode(errors="replace").decode()


def _places(words: Words, low: int, high: int, finder: GramFinder) -> tuple[Ints, Ints, Ints]:
    """The grams among one text's words, each with its first and last word."""
    known, parts = finder.grams.grams, []
    for size in finder.sizes.tolist():
        stops = np.arange(low + size, high + 1)
        hashes = words.grams(stops, np.full(len(stops), size))
        numbers = np.minimum(np.searchsorted(known, hashes), len(known) - 1)
        found = known[numbers] == hashes
        parts.append((numbers[found], stops[found] - low - size, stops[found] - low - 1))
    numbers, firsts, lasts = map(np.concatenate, zip(*parts, strict=True))
    return numbers, firsts, lasts
