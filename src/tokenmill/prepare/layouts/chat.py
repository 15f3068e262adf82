"""Conversations, through the tokenizer's template, with loss on the assistant's turns."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.prepare.layouts.base import Draft, DraftPart, RecordLayout, as_text
from tokenmill.prepare.layouts.chat_template import CLOSE, OPEN, ChatTemplate
from tokenmill.tokenizers.base import Tokenizer

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_TAIL_CHARS = 200


class Chat(RecordLayout):
    masked = parts_are_one_text = True
    optional_keys = ("tools",)

    def __init__(self, keys: tuple[str, ...], tokenizer: Tokenizer, template: str | None) -> None:
        self.keys = keys
        source = template or tokenizer.chat_template
        if source is None:
            raise ConfigError("The tokenizer has no chat template. Give one with --chat-template.")
        by_role = {
            f"{role}_token": tokenizer.decode([n]) for role, n in tokenizer.special_ids.items()
        }
        self._template = ChatTemplate(source, by_role)
        spellings = sorted(filter(None, (tokenizer.decode([n]) for n in tokenizer.control_ids)))
        self.special = re.compile("|".join(map(re.escape, reversed(spellings))) or "(?!)")

    def drafts(self, record: Mapping[str, Any], name: str) -> list[Draft]:
        if not isinstance(record[name], list):
            raise DataError(f"{name!r} is not a list of messages")
        messages = [_message(each, number) for number, each in enumerate(record[name], 1)]
        if not any(message["role"] == "assistant" for message in messages):
            raise DataError("no message has the role 'assistant', so nothing would have loss")
        text = self._template.render(messages, record["tools"])
        find = self._marked_turns if self._template.marks_turns else self._found_turns
        parts, done = [], 0
        for start, stop in find(text, messages, record["tools"]):
            parts += [DraftPart(text[done:start], loss=False), DraftPart(text[start:stop])]
            done = stop
        return [parts + [DraftPart(text[done:], loss=False)] * (done < len(text))]

    def spelled_special_tokens(self, record: Mapping[str, Any], name: str) -> int:
        contents = (_message(each, 0).get("content") or "" for each in record[name])
        return sum(len(self.special.findall(content)) for content in contents)

    def _marked_turns(
        self, text: str, messages: list[Any], tools: Any
    ) -> Iterator[tuple[int, int]]:
        marked = self._template.render(messages, tools, marks=True)
        if marked.replace(OPEN, "").replace(CLOSE, "") != text:
            raise DataError("it holds U+FDD0 or U+FDD1, which mark the assistant's turns")
        for number, turn in enumerate(re.finditer(f"{OPEN}[^{CLOSE}]*{CLOSE}", marked)):
            yield turn.start() - 2 * number, turn.end() - 2 * number - 2

    def _found_turns(self, text: str, messages: list[Any], tools: Any) -> Iterator[tuple[int, int]]:
        """A turn runs from where the model would be prompted to the token that ends it."""
        stop: int | None = 0
        for number, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            start = self._start(text, messages[:number], message, tools, stop or 0)
            stop = None if start is None else self._stop(text, messages[: number + 1], tools, start)
            if start is None or stop is None:
                raise DataError(
                    f"message {number + 1} cannot be found in what the chat template makes of it "
                    "(a --chat-template can mark it with {% generation %})"
                )
            yield start, stop

    def _start(
        self, text: str, before: list[Any], message: Any, tools: Any, done: int
    ) -> int | None:
        prompt = self._template.render(before, tools, prompt=True) if before else ""
        history = self._template.render(before, tools) if before else ""
        if prompt != history and text.startswith(prompt) and len(prompt) >= done:
            return len(prompt)
        # The template has no prompt of its own, or writes earlier turns otherwise once more follow.
        content = (message.get("content") or "").strip()
        found = text.find(content, max(done, len(history) if text.startswith(history) else 0))
        return found if content and found >= 0 else None

    def _stop(self, text: str, messages: list[Any], tools: Any, start: int) -> int | None:
        so_far = self._template.render(messages, tools).rstrip()
        if text.startswith(so_far) and len(so_far) >= start:
            return len(so_far)
        tail = (messages[-1].get("content") or "").rpartition("</think>")[2].strip()[-_TAIL_CHARS:]
        closed = re.compile(f"{re.escape(tail)}\\s*(?:{self.special.pattern})").search(text, start)
        return closed.end() if closed else None


def _message(message: object, number: int) -> dict[str, Any]:
    if isinstance(message, Mapping) and "role" not in message and "from" in message:
        role = as_text(message["from"], f"'from' of message {number}")
        message = {"role": _SHAREGPT_ROLES.get(role, role), "content": message.get("value")}
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise DataError(f"message {number} is not an object with 'role' and 'content'")
    if message.get("content") is not None or not message.get("tool_calls"):
        as_text(message.get("content"), f"'content' of message {number}")
    # Parquet gives every message every key, as null, and templates ask which keys there are.
    return {key: value for key, value in message.items() if value is not None or key == "content"}
