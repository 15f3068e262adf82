"""Texts to the ids that a model reads and the ids that it is scored on.

Contexts and continuations are cut as by lm-evaluation-harness, and for a GLM laid out as in its
paper: the context is Part A, and the continuation fills a blank at its end.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.text import excerpt
from tokenmill.decoding.conventions import Conventions, source_frame
from tokenmill.models.base import LanguageModel
from tokenmill.tokenizers.base import Tokenizer, text_problem

_BLANK_SHARE = 4  # Of a window of text, a GLM fills in a quarter and reads the rest.


class Scored(NamedTuple):
    """The last ids of `fed` each predict one of `targets`."""

    fed: list[int]
    targets: list[int]
    sep: int = 0  # For a GLM, the length of Part A.


class RequestEncoder:
    """For a model that reads `limit` tokens."""

    def __init__(
        self, tokenizer: Tokenizer, conventions: Conventions, limit: int, model: LanguageModel
    ) -> None:
        vocab_size, task = model.vocab_size, getattr(model.config, "task", None)
        self.tokenizer, self._limit, self._vocab_size = tokenizer, limit, vocab_size
        ids, objective = tokenizer.special_ids, conventions.objective
        self._start = list(conventions.start_ids)
        # What the model has seen before a text: its own first token, or the last text's end.
        ends = list(conventions.end_ids[:1]) if objective else []
        usual = [ids[role] for role in ("bos", "eod") if role in ids]
        self._prefix = self._start or (ends or usual)[:1]
        # The ids before and after Part A or a source, and the one that opens what follows.
        self._blank: tuple[list[int], list[int], int] | None = None
        self.block_step = 0 if objective.get("no_block_position") else 1
        if task == "masked":
            raise ConfigError(
                "a masked model gives no probability to a text. For its loss, use `tokenmill eval`."
            )
        if task == "seq2seq":
            self._blank = source_frame(model, tokenizer, conventions)
        elif objective.get("objective") == "BlankInfilling":
            for layout in ("masked_lm", "encoder_decoder"):
                if objective.get(layout):
                    raise ConfigError(f"the model was trained with {layout}, so it scores no text.")
            roles = "cls", "gmask" if objective.get("task_mask") else "mask", "sop"
            if any(ids.get(role, vocab_size) >= vocab_size for role in roles):
                raise ConfigError(
                    "the tokenizer lacks the commands that this GLM was trained with. Name one "
                    "that has them, as in --tokenizer glm:google-bert/bert-base-uncased."
                )
            self._blank = [ids[roles[0]]], [ids[roles[1]]], ids[roles[2]]
        if self._blank:
            self._limit -= len(self._blank[0] + self._blank[1])
            self._start = self._prefix = []
        if self._limit < 1:
            raise ConfigError(f"A length of {limit} leaves no room for text. Raise --max-length.")

    def encode(self, texts: list[str]) -> list[list[int]]:
        literal = self.tokenizer.literal_in_corpora
        return [x.tolist() for x in self.tokenizer.encode_reference(texts, literal=literal).rows()]

    def pairs(
        self, pairs: Sequence[tuple[str, str]], places: Sequence[str]
    ) -> tuple[list[Scored], Counter[str]]:
        """Also counts the contexts that were `cut`, and the pairs with `unscored` text."""
        for pair, place in zip(pairs, places, strict=True):
            for name, text in zip(("context", "continuation"), pair, strict=True):
                if problem := text_problem(text):
                    raise DataError(f"{place}: the {name} {problem}. Repair it.")
        # White space at a context's end belongs to the next token.
        stripped = list(dict.fromkeys(context.rstrip() for context, _ in pairs))
        contexts = dict(zip(stripped, self.encode(stripped), strict=True))
        wholes = self.encode([context + continuation for context, continuation in pairs])
        requests, tally = [], Counter[str]()
        for (text, continuation), whole, place in zip(pairs, wholes, places, strict=True):
            context = contexts[text.rstrip()]
            targets = whole[len(context) :]
            tally["unscored"] += whole[: len(context)] != context
            if text and not (context or self._start or self._blank):
                raise DataError(f"{place}: the context is only white space. Give text, or none.")
            if not text:
                if targets[: len(self._prefix)] == self._prefix:
                    targets = targets[len(self._prefix) :]
                context = self._opening()
            elif context[: len(self._start)] != self._start:
                context = self._start + context
            if not targets:
                raise DataError(
                    f"{place}: the continuation {excerpt(continuation)} adds no token to the "
                    "context. Begin it with a space, or move the rest of the word into it."
                )
            if len(targets) > self._limit:
                raise DataError(
                    f"{place}: the continuation {excerpt(continuation, 30)} has {len(targets):,} "
                    f"tokens, and the model takes {self._limit:,}. Shorten it, or leave it out."
                )
            room = self._limit - len(targets) + (not self._blank)
            tally["cut"] += len(context) > room
            requests.append(self._laid_out(context[max(len(context) - room, 0) :], targets, place))
        return requests, tally

    def windows(self, ids: list[int], place: str) -> Iterator[Scored]:
        """Requests that score each token of a document once."""
        limit, opening = self._limit, self._opening()
        text, done = opening + ids, len(opening)
        while done < len(text):
            if self._blank:
                stop = min(done + (max(limit // _BLANK_SHARE, 1) if done else limit), len(text))
                start = max(stop - limit, 0)
            else:
                stop = min(done + limit, len(text))
                start = max(stop - 1 - limit, 0)
            yield self._laid_out(text[start:done], text[done:stop], place)
            done = stop

    def _opening(self) -> list[int]:
        if not self._prefix and not self._blank:
            raise ConfigError(
                "The tokenizer has neither a start nor an end token, so a text's first token has "
                "nothing to follow. Give a context."
            )
        return self._prefix

    def _laid_out(self, context: list[int], targets: list[int], place: str) -> Scored:
        if not 0 <= min(ids := context + targets) <= max(ids) < self._vocab_size:
            raise DataError(
                f"{place} has ids up to {max(ids)}, and the model's vocabulary has "
                f"{self._vocab_size}. Use the tokenizer that the model was trained with."
            )
        if self._blank is None:
            return Scored(ids[:-1], targets)
        before, after, opener = self._blank
        first = [*before, *context, *after] or [opener]  # An encoder needs something to read.
        return Scored([*first, opener, *targets[:-1]], targets, len(first))
