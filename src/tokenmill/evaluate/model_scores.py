"""`score` and `loglikelihoods`: any model that tokenmill loads, on any text."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.corpus.corpus import Corpus
from tokenmill.decoding.conventions import conventions_of, tokenizer_of
from tokenmill.evaluate.benchmark_files import Named, named_files, read_rows
from tokenmill.evaluate.benchmarks import exam_of, exp, nats_of, warn_of
from tokenmill.evaluate.requests import RequestEncoder, Scored
from tokenmill.evaluate.trees import TreeScorer
from tokenmill.models.base import LanguageModel
from tokenmill.models.devices import find_device
from tokenmill.models.pretrained import find_pretrained
from tokenmill.models.products import use_fastest_products
from tokenmill.models.storage import is_built_in
from tokenmill.readers.options import ReadOptions
from tokenmill.tokenizers.base import Tokenizer

_TOKENS_AT_ONCE = 1 << 20
_USUAL_LENGTH = 2048  # For a model that names none, as in the harness.
_Document = tuple[str, list[int], int]  # Its place, its ids and its bytes.


class LoadedScorer:
    def __init__(
        self,
        name_or_folder: StrPath,
        tokenizer: StrPath | Tokenizer | None,
        device: str,
        max_length: int | None,
    ) -> None:
        where, found = find_device(str(device), "device"), find_pretrained(name_or_folder)
        model, place = replace(found, lenient=True).model(), found.run or found.path
        if not isinstance(model, LanguageModel):
            raise ConfigError(f"{place} holds no language model. Give the folder of an lm.* run.")
        if (codec := tokenizer_of(found, tokenizer)) is None:
            raise DataError(f"{place} stores no tokenizer. Name one with --tokenizer.")
        if max_length is not None:
            require_whole(1, max_length=max_length)
            if max_length > (most := model.position_limit or max_length):
                raise ConfigError(
                    f"max_length is {max_length}, and the model takes {most}. Lower it."
                )
        limit = max_length or model.config.max_positions or _USUAL_LENGTH
        conventions = conventions_of(found, model, codec)
        self.encoder = RequestEncoder(codec, conventions, limit, model)
        if is_built_in(model.config):
            use_fastest_products(model)
        self.answer = TreeScorer(model.to(where), where, self.encoder.block_step)

    def pairs(self, requests: Iterable[Any]) -> list[tuple[float, bool]]:
        pairs = list(requests)
        for number, pair in enumerate(pairs):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise ConfigError(f"Request {number} is no pair. Give (context, continuation).")
        encoded, tally = self.encoder.pairs(pairs, [f"Request {n}" for n in range(len(pairs))])
        warn_of(tally, "loglikelihoods")
        return self.answer(encoded, "Scoring")

    def text(self, documents: Iterator[_Document], name: str) -> dict[str, float]:
        nats, tokens, size, count = 0.0, 0, 0, 0
        while True:
            requests, goal = list[Scored](), tokens + _TOKENS_AT_ONCE
            for place, ids, own_size in documents:
                requests += self.encoder.windows(ids, place)
                tokens, size, count = tokens + len(ids), size + own_size, count + 1
                if tokens >= goal:
                    break
            if not requests:
                break
            nats += nats_of(self.answer(requests, f"text, up to token {tokens:,}"))
        if not tokens:
            raise DataError(f"{name} has no tokens to score. Check it.")
        scores = {"loss": nats / tokens, "perplexity": exp(nats / tokens)}
        scores["bits_per_byte"] = nats / size / math.log(2) if size else math.nan
        return scores | {"tokens": tokens, "bytes": size, "count": count}


def loglikelihoods(
    model: StrPath,
    requests: Iterable[tuple[str, str]],
    *,
    tokenizer: StrPath | Tokenizer | None = None,
    device: str = "auto",
    max_length: int | None = None,
) -> list[tuple[float, bool]]:
    """For each context and continuation: the sum of the continuation's log-probabilities, and
    whether each of its tokens was the model's top choice. `model` is anything that `load_model`
    takes. A context that does not fit in `max_length` tokens, or the model's, loses its beginning.
    """
    return LoadedScorer(model, tokenizer, device, max_length).pairs(requests)


def score(
    model: StrPath,
    *,
    text: Corpus | StrPath | Sequence[StrPath] | None = None,
    benchmarks: Named = (),
    shots: int = 0,
    limit: int | None = None,
    json_key: str = "text",
    tokenizer: StrPath | Tokenizer | None = None,
    device: str = "auto",
    max_length: int | None = None,
    **reading: Any,
) -> dict[str, dict[str, float]]:
    """The figures of each of `benchmarks`, and under "text" the loss, perplexity and bits per byte
    on files or a corpus. `benchmarks` maps names to files, or to None for the hub's copy.

    `shots` solved examples come before each question, and `limit` keeps to the first questions or
    documents. `reading` has `preprocess`'s options for the files of `text`.
    """
    require_whole(0, shots=shots)
    if limit is not None:
        require_whole(1, limit=limit)
    files = named_files(benchmarks)
    if text is None and not files:
        raise ConfigError("There is nothing to score. Add --text FILE or --benchmark NAME.")
    if shots and not files:
        raise ConfigError("--shots has no effect on --text. Leave it out.")
    options = ReadOptions(**reading)
    options = replace(options, document_per=options.document_per or "file")
    scorer = LoadedScorer(model, tokenizer, device, max_length)
    # Every file is checked before minutes go into the first.
    exams = {name: exam_of(name, x, scorer.encoder, shots, limit) for name, x in files.items()}
    scores = {}
    if text is not None:
        documents = _documents(text, json_key, options, scorer.encoder)
        scores["text"] = scorer.text(islice(documents, limit), str(text))
    for name, exam in exams.items():
        scores[name] = exam.figures(scorer.answer(exam.requests, name))
    return scores


def _documents(
    text: Any, key: str, options: ReadOptions, encoder: RequestEncoder
) -> Iterator[_Document]:
    for source in text if isinstance(text, list | tuple) else [text]:
        if isinstance(source, Corpus) or _is_corpus(os.fspath(source)):
            corpus = source if isinstance(source, Corpus) else Corpus(source)
            yield from _of_corpus(corpus, encoder)
            continue
        for place, row in read_rows([source], options, [key]):
            try:
                content = row[key]
            except DataError as error:
                raise DataError(f"{place}: {error}. Fix it, or name another --json-key.") from None
            yield place, encoder.encode([content])[0], len(content.encode())


def _is_corpus(path: str) -> bool:
    stem, extension = os.path.splitext(path)
    stems = [path, stem] if extension in (".bin", ".idx") else [path]
    return any(remote.exists(f"{x}{end}") for x in stems for end in (".idx", "-00000.idx"))


def _of_corpus(corpus: Corpus, encoder: RequestEncoder) -> Iterator[_Document]:
    """Without the tokens that frame a document, so that it scores as its text does."""
    ours = encoder.tokenizer
    theirs = corpus.tokenizer or ours  # A bare pair is taken to have the model's.
    before, after = theirs.template()
    roles = {**theirs.special_ids, **corpus.special_ids}
    opening = {*before, *(roles[role] for role in ("bos", "cls") if role in roles)}
    closing = {*after, *(roles[role] for role in ("eod",) if role in roles)}
    for number, stored in enumerate(corpus):
        ids = stored.tolist()
        while ids and ids[-1] in closing:
            ids.pop()
        ids = ids[next((n for n, token in enumerate(ids) if token not in opening), 0) :]
        content = theirs.decode(ids)
        if theirs.fingerprint != ours.fingerprint:
            (ids,) = encoder.encode([content])
        yield f"Document {number} of {corpus.name}", ids, len(content.encode())
