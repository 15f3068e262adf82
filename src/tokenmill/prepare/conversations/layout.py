"""Records that hold conversations, with loss on the assistant's turns."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping
from datetime import date
from typing import Any

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.prepare.conversations.formats import ChatFormat, special_spellings
from tokenmill.prepare.conversations.messages import (
    MESSAGE_KEYS,
    SIDE_KEYS,
    Conversation,
    conversation_of,
    without_nulls,
)
from tokenmill.prepare.conversations.turns import TurnFinder
from tokenmill.prepare.layouts.base import Draft, DraftPart, RecordLayout
from tokenmill.prepare.recipe import Recipe
from tokenmill.tokenizers.base import Tokenizer

_log = logging.getLogger(__name__)
_PAIR = ("prompt", "completion")


class ChatLayout(RecordLayout):
    masked = parts_are_one_text = True

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        self._prompt_keys = recipe.prompt_key
        self._finds_key = recipe.json_keys == MESSAGE_KEYS[:1] and not recipe.prompt_key
        self.keys = () if self._finds_key else (*recipe.prompt_key, *recipe.json_keys)
        usual = (*MESSAGE_KEYS, *_PAIR) if self._finds_key else ()
        # Beside messages under a nested key, such as `input.messages`, or else at the top.
        parents = dict.fromkeys([*(key[: key.rfind(".") + 1] for key in self.keys), ""])
        self._side_keys = {
            name: [parent + name for parent in parents if parent + name not in self.keys]
            for name in SIDE_KEYS
        }
        self.optional_keys = (*usual, *(key for keys in self._side_keys.values() for key in keys))

        chat = ChatFormat(recipe.chat_templates(tokenizer), recipe.chat_variables or {})
        if not chat.templates:
            raise ConfigError("The tokenizer has no chat template. Give one with --chat-template.")
        if recipe.chat_template and "{" not in recipe.chat_template:
            raise ConfigError("chat_template is no template. Give its text, not a file's name.")
        self._begins_twice = recipe.prepend_bos and bool(chat.start_ids(tokenizer))
        day = date.fromisoformat(recipe.chat_date) if recipe.chat_date else None
        self._finders = chat.finders(tokenizer, day)
        spellings = sorted(special_spellings(tokenizer), reverse=True)
        self._special = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        ends = dict.fromkeys(end for each in self._finders.values() for end in each.end_tokens)
        self._end_ids = [n for end in ends if (n := tokenizer.token_to_id(end)) is not None]
        self._end_tokens, self._adds_end = list(ends), recipe.append_eod

    def warn(self) -> None:
        if self._begins_twice:
            _log.warning("The chat template writes a begin token, and --prepend-bos adds another.")
        if self._end_ids or (self._adds_end and not self._end_tokens):
            return
        if self._end_tokens:
            _log.warning(
                "The chat template ends a turn with %s, which is not one token of this tokenizer, "
                "so generation cannot stop at it. Use the template's own tokenizer.",
                self._end_tokens[0],
            )
        else:
            _log.warning(
                "The chat template writes no token that ends a turn, so a model would not learn "
                "to stop. Add one to it, or pass --append-eod."
            )

    def counted_drafts(
        self, record: Mapping[str, Any], name: str, *, columnar: bool
    ) -> tuple[list[Draft], Mapping[str, int]]:
        try:
            conversation = self._conversation(record, name, columnar)
            finder = self._finder(conversation)
            turns = finder.find(conversation)
            spelled = sum(len(self._special.findall(x)) for x in _texts(conversation.messages))
        except RecursionError:
            raise DataError("its values are nested too deeply") from None
        parts, done = [], 0
        for start, stop in turns.spans:
            parts.append(DraftPart(turns.text[done:start], loss=False))
            parts.append(DraftPart(turns.text[start:stop]))
            done = stop
        if done < len(turns.text):
            parts.append(DraftPart(turns.text[done:], loss=False))
        counts = {
            "spelled_special_tokens": spelled,
            "odd_weights": conversation.odd_weights,
            "reasoning_cut": turns.cut_reasoning,
            "tool_lists_left_out": int(turns.leaves_out_tools),
        }
        return [parts], counts

    def _conversation(self, record: Mapping[str, Any], name: str, columnar: bool) -> Conversation:
        if columnar:
            record = {key: without_nulls(value) for key, value in record.items()}
        side = {
            name: next((record[key] for key in keys if record[key] is not None), None)
            for name, keys in self._side_keys.items()
        }
        if not self._finds_key:
            return conversation_of(record, name, self._prompt_keys, side)
        for key in MESSAGE_KEYS:
            if record[key] is not None:
                return conversation_of(record, key, (), side)
        if any(record[key] is None for key in _PAIR):
            raise DataError(
                "it has no 'messages' or 'conversations', and no 'prompt' with a 'completion' "
                "(--json-keys and --prompt-key can name other keys)"
            )
        return conversation_of(record, "completion", ["prompt"], side)

    def _finder(self, conversation: Conversation) -> TurnFinder:
        name = "tool_use" if conversation.tools and "tool_use" in self._finders else "default"
        if name not in self._finders:
            raise DataError("it has no tools, and the tokenizer has only a template for tool use")
        return self._finders[name]


def _texts(messages: list[Any]) -> Iterator[str]:
    for message in messages:
        content = message.get("content")
        for text in [
            *(content if isinstance(content, list) else [content]),
            message.get("thinking"),
        ]:
            if isinstance(text, str):
                yield text
