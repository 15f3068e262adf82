"""A conversation with a model, through its chat template."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from datetime import date

import torch

from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.decoding.continuation import CachedSteps, Context, require_known
from tokenmill.decoding.conventions import conventions_of, trained_format
from tokenmill.decoding.generation import language_model_on
from tokenmill.decoding.sampling import Sampling, seeded_generator
from tokenmill.models.devices import find_device
from tokenmill.models.pretrained import find_pretrained
from tokenmill.prepare.conversations.formats import ChatFormat
from tokenmill.prepare.conversations.messages import Conversation
from tokenmill.prepare.conversations.template import ChatTemplate

_log = logging.getLogger(__name__)


class Chat:
    """A conversation with any model that `load_model` takes and that has a chat template.
    `messages` holds it so far. The other arguments are as for `generate`.
    """

    def __init__(
        self,
        model: StrPath,
        *,
        system: str | None = None,
        max_new_tokens: int = 512,
        temperature: float = Sampling.temperature,
        top_k: int | None = Sampling.top_k,
        top_p: float | None = None,
        seed: int = 0,
        device: str = "auto",
    ) -> None:
        require_whole(1, max_new_tokens=max_new_tokens)
        self._sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p)
        self._limit, self._generator = max_new_tokens, seeded_generator(seed)
        where, found = find_device(str(device), "device"), find_pretrained(model)
        tokenizer, trained = found.tokenizer(), trained_format(found)
        templates = (trained and trained.chat_templates) or (tokenizer and tokenizer.chat_templates)
        if tokenizer is None or not templates or "default" not in templates:
            raise ConfigError(
                f"{model} has no chat template. Tune it on conversations with tune.chat.Full, or "
                "continue a text with `tokenmill generate`."
            )
        self._tokenizer, self._model = tokenizer, language_model_on(where, found)
        self._template = ChatTemplate(templates["default"], tokenizer.named_tokens, date.today())
        self._ends = {*conventions_of(found, self._model, tokenizer).end_ids}
        self._ends |= {*ChatFormat({"default": templates["default"]}, {}).end_ids(tokenizer)}
        self._ends |= {tokenizer.special_ids[x] for x in ("eod",) if x in tokenizer.special_ids}
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        if system and system.strip() not in self._rendered([*self.messages, _said("Hello")]):
            raise ConfigError(f"the template of {model} leaves out a system prompt. Give none.")

    def reply(self, text: str) -> Iterator[str]:
        """The answer to `text`, piece by piece as it is drawn. Both join `messages`."""
        ids, room = self._prompt([*self.messages, _said(text)])
        answer = {"role": "assistant", "content": ""}
        self.messages += [_said(text), answer]
        return self._drawn(ids, room, answer)

    def _drawn(self, ids: list[int], room: int, answer: dict[str, str]) -> Iterator[str]:
        step = CachedSteps(self._model, [Context(ids)], self._tokenizer.vocab_size)
        # A token's text can depend on the one before it.
        drawn, before = ids[-1:], len(self._tokenizer.decode(ids[-1:]))
        for count in range(1, room + 1):
            log_probs, _ = step(torch.tensor(drawn[-1:]), torch.tensor([0]))
            token = self._sampling.draw(log_probs[0], self._generator)
            drawn += [] if (ended := token in self._ends) else [token]
            text = self._tokenizer.decode(drawn)[before:].lstrip()
            if not ended and count < room:
                text = text.rstrip("\ufffd")  # The rest of that character is yet to come.
            if piece := text[len(answer["content"]) :]:
                answer["content"] = text
                yield piece
            if ended:
                return
        _log.warning("the answer was cut off after %d tokens.", room)

    def _rendered(self, messages: list[dict[str, str]]) -> str:
        try:
            return self._template.render(Conversation(messages), prompt=True)
        except DataError as error:
            raise ConfigError(f"The conversation cannot be written: {error}. Change it.") from None

    def _prompt(self, messages: list[dict[str, str]]) -> tuple[list[int], int]:
        """Its ids, and the room for an answer. The earliest turns make way for that."""
        most = self._model.position_limit
        first, dropped = int(messages[0]["role"] == "system"), 0
        while True:
            ids = self._tokenizer.encode(self._rendered(messages))
            room = self._limit if most is None else min(self._limit, most - len(ids))
            if most is None or room >= min(self._limit, most // 4) or len(messages) < first + 3:
                break
            messages, dropped = messages[:first] + messages[first + 2 :], dropped + 2
        if room < 1:
            raise ConfigError(
                f"the message takes {len(ids):,} tokens, and the model reads {most:,}. Shorten it."
            )
        if dropped:
            _log.warning("the model has no room for the first %d messages.", dropped)
        require_known(ids, self._model.vocab_size)
        return ids, room


def _said(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}
