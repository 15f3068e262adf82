"""Where each text of a conversation lands in what a template makes of it.

The conversation is rendered twice: as it is, and with a numbered mark on either side of each text.
If taking the marks out gives the first rendering, their positions hold for it. Nothing is searched
for, so an answer may repeat a question, or spell a header.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal, NamedTuple

from tokenmill.core.errors import DataError
from tokenmill.prepare.conversations.messages import (
    CALL_TEXT,
    REASONING_KEYS,
    RESULT,
    TOOL_ROLES,
    Conversation,
    Message,
    Parts,
    parsed,
)
from tokenmill.prepare.conversations.template import ChatTemplate

# Digits come through `upper`, `tojson` and `repr` as they are.
_PREFIX = "8052719364613097"
_MARK = re.compile(_PREFIX + "([0-9]{7})([01])")
# What templates look for in a content. A mark must not part it from the content's edge.
_SWITCH = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]+\]|/[a-z_]*think[a-z_]*|/system_override")

Kind = Literal["content", "reasoning", "call", "arguments"]


class MarkedText(NamedTuple):
    message: int
    kind: Kind


class Extent(NamedTuple):
    """Where marked text `number` lies in a rendering."""

    start: int
    stop: int
    number: int


@dataclass(frozen=True)
class Rendering:
    text: str
    extents: list[Extent]  # In the order of the text.


@dataclass(frozen=True)
class Located:
    """A conversation in the form that the template takes, and its whole rendering."""

    conversation: Conversation
    marked: Conversation
    texts: list[MarkedText]
    rendering: Rendering
    cut: frozenset[int]  # The messages of which the template cuts reasoning, as it is meant to.


class _Refused(DataError):
    """The template did render the conversation, but not as it should."""


class Locator:
    def __init__(self, template: ChatTemplate, special_tokens: Container[str]) -> None:
        self.template = template
        # GLM-4's template writes any role as a token, and the one that it has is this.
        observes = "<|observation|>" in special_tokens and "<|{{" in template.source
        usual = _renaming((RESULT,), "observation" if observes else "tool")
        self._roles = [usual, _renaming(TOOL_ROLES, "tool")]
        self.keep_in_texts(())
        self._contents = self._probe_contents()

    def keep_in_texts(self, tokens: tuple[str, ...]) -> None:
        """Take these tags of the template for ordinary text where a content spells them."""
        tags = {"<think>", "</think>", *_SWITCH.findall(self.template.source)} - {*tokens}
        listed = "|".join(map(re.escape, sorted(tags, key=lambda tag: (-len(tag), tag))))
        self.switches = re.compile(f"({listed})")

    def _probe_contents(self) -> list[_Change]:
        """How the template takes a content. Most print a list of parts as Python would."""
        rendered = []
        for content in (_PREFIX, _ListedParts.of([_PREFIX])):
            messages = [{"role": role, "content": content} for role in ("user", "assistant")]
            try:
                rendered.append(self.template.render(Conversation(messages)))
            except DataError:
                rendered.append("")
        as_text, as_parts = rendered
        printed = str(_ListedParts.of([_PREFIX])[0]) in as_parts
        if as_text.count(_PREFIX) < as_parts.count(_PREFIX) and not printed:
            return [_as_parts]
        return [_several_as_parts, _as_one_text] if as_text == as_parts else [_as_one_text]

    def locate(self, conversation: Conversation) -> Located:
        """In the first form of the messages that reaches the text whole."""
        errors: list[DataError] = []
        for messages in _forms(conversation.messages, self._contents, self._roles):
            try:
                return self._locate(replace(conversation, messages=messages))
            except DataError as error:
                errors.append(error)
        raise next((error for error in errors if isinstance(error, _Refused)), errors[0])

    def _locate(self, conversation: Conversation) -> Located:
        text = self.template.render(conversation)
        if _PREFIX in text:
            raise _Refused(f"it holds the digits {_PREFIX}, with which its turns are marked")
        marker = _Marker(self.switches)
        messages = [marker.message(each, n) for n, each in enumerate(conversation.messages)]
        marked, texts = replace(conversation, messages=messages), marker.texts
        rendering = self.render(marked, texts)
        if rendering.text != text:
            raise _Refused(
                "what the chat template writes depends on the characters at the edge of a text, "
                "so its turns cannot be checked"
            )
        found = {extent.number for extent in rendering.extents}
        missing = [number for number in range(len(texts)) if number not in found]
        for number in missing:
            if not self._is_cut_by_design(marked, texts, number):
                raise _Refused(_left_out(texts[number], messages))
        self._check_values_without_text(conversation, text, set(texts))
        cut = frozenset(texts[number].message for number in missing)
        return Located(conversation, marked, texts, rendering, cut)

    def _check_values_without_text(
        self, conversation: Conversation, text: str, marked: set[MarkedText]
    ) -> None:
        """Numbers take no marks. They reach the text if others in their place would change it."""
        messages = conversation.messages
        for index, message in enumerate(messages):
            others: dict[Kind, Message] = {}
            if message["role"] in TOOL_ROLES and not isinstance(message["content"], str):
                others["content"] = {**message, "content": _PREFIX}
            if any(call["function"]["arguments"] for call in message.get("tool_calls", ())):
                others["arguments"] = _with_arguments(message, lambda _: {"other": _PREFIX})
            for kind, other in others.items():
                if (what := MarkedText(index, kind)) in marked:
                    continue
                changed = replace(
                    conversation, messages=[*messages[:index], other, *messages[index + 1 :]]
                )
                if self.template.render(changed) == text:
                    raise _Refused(_left_out(what, messages))

    def _is_cut_by_design(self, marked: Conversation, texts: list[MarkedText], number: int) -> bool:
        """Reasoning is. So are the words beside a call, if they show until the next answer."""
        index, kind = texts[number]
        if kind != "content" or "tool_calls" not in marked.messages[index]:
            return kind == "reasoning"
        so_far = self.render(replace(marked, messages=marked.messages[: index + 1]), texts)
        return any(extent.number == number for extent in so_far.extents)

    def render(
        self, marked: Conversation, texts: list[MarkedText], *, prompt: bool = False
    ) -> Rendering:
        first, *rest = _MARK.split(self.template.render(marked, prompt=prompt))
        pieces, extents, named = [first], [], set()
        length, start, opened = len(first), 0, None
        for digits, closes, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            number = int(digits)
            if closes == "0":
                start, opened = length, number
            elif number == opened and number < len(texts) and number not in named:
                extents.append(Extent(start, length, number))
                if texts[number].kind == "call":  # Its name may come again, in the tool's answer.
                    named.add(number)
            pieces.append(after)
            length += len(after)
        return Rendering("".join(pieces), extents)

    def render_with_answer(self, marked: Conversation, texts: list[MarkedText]) -> Rendering:
        """`marked` and one more answer, up to where that answer's words begin."""
        answer = {"role": "assistant", "content": _marked("answer", len(texts))}
        if any(isinstance(each.get("content"), _ListedParts) for each in marked.messages):
            answer = _as_parts(answer)
        longer = replace(marked, messages=[*marked.messages, answer])
        rendering = self.render(longer, [*texts, MarkedText(len(marked.messages), "content")])
        starts = [extent.start for extent in rendering.extents if extent.number == len(texts)]
        return Rendering(rendering.text[: min(starts, default=None)], rendering.extents)


def _marked(words: str, number: int) -> str:
    return f"{_PREFIX}{number:07d}0{words}{_PREFIX}{number:07d}1"


def _left_out(text: MarkedText, messages: list[Message]) -> str:
    message = messages[text.message]
    what = {"call": "a tool call of ", "arguments": "a call's arguments in "}.get(text.kind, "")
    if not what and "tool_calls" in message:
        what = "the words beside the tool call in "
    return (
        f"the chat template leaves out {what}message {text.message + 1}, whose role is "
        f"{message['role']!r:.40} (--chat-template can name a template that has a place for it)"
    )


class _Marker:
    def __init__(self, switches: re.Pattern[str]) -> None:
        self._switches = switches
        self.texts: list[MarkedText] = []

    def message(self, message: Message, index: int) -> Message:
        marked = dict(message)
        if thought := message.get("reasoning_content"):
            thought = self._text(thought, MarkedText(index, "reasoning"))
            marked |= {key: thought for key in REASONING_KEYS if key in message}
        content, answers = message.get("content"), message["role"] == "assistant"
        if isinstance(content, str):
            marked["content"] = self._content(content, index, answers)
        elif isinstance(content, _ListedParts):
            texts = [self._content(part["text"], index, answers) for part in content]
            marked["content"] = _ListedParts.of(texts)
        elif content is not None:
            marked["content"] = self._json(content, MarkedText(index, "content"))
        if CALL_TEXT in message:
            marked[CALL_TEXT] = self._json(message[CALL_TEXT], MarkedText(index, "arguments"))
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
        return marked

    def _content(self, content: str, index: int, answers: bool) -> str:
        if not answers or "</think>" not in content:
            return self._text(content, MarkedText(index, "content"))
        thought, tag, rest = content.rpartition("</think>")
        thought = self._text(thought, MarkedText(index, "reasoning"))
        return thought + tag + self._text(rest, MarkedText(index, "content"))

    def _call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        function = dict(call["function"])
        function["name"] = self._text(function["name"], MarkedText(index, "call"))
        function["arguments"] = self._json(function["arguments"], MarkedText(index, "arguments"))
        return {**call, "function": function}

    def _json(self, value: Any, what: MarkedText) -> Any:
        if isinstance(value, dict):
            return {key: self._json(item, what) for key, item in value.items()}
        if isinstance(value, list):
            return [self._json(item, what) for item in value]
        return self._text(value, what) if isinstance(value, str) else value

    def _text(self, text: str, what: MarkedText) -> str:
        """White space and switches stay outside the marks, where a template may trim them."""
        pieces = self._switches.split(text)
        for at in range(0, len(pieces), 2):
            if words := pieces[at].strip():
                before, _, after = pieces[at].partition(words)
                pieces[at] = before + _marked(words, len(self.texts)) + after
                self.texts.append(what)
        return "".join(pieces)


class _ListedParts(list[dict[str, str]]):
    @classmethod
    def of(cls, texts: list[str]) -> _ListedParts:
        return cls({"type": "text", "text": text} for text in texts)


_Change = Callable[[Message], Message]


def _forms(
    messages: list[Message], contents: list[_Change], roles: list[_Change]
) -> Iterator[list[Message]]:
    """The ways to hand `messages` to a template, the usual one first. Templates differ in whether
    they want parts or a text, JSON as an object or as text, and what content beside a call.
    """
    beside: list[_Change] = [dict, _empty_as(""), _empty_as(None)]
    tried: list[list[Message]] = []
    for role, content, values, empty in product(
        roles, contents, (_as_objects, _as_json_texts), beside
    ):
        form = [role(content(values(empty(message)))) for message in messages]
        if form not in tried:
            tried.append(form)
            yield form


def _renaming(old: tuple[str, ...], role: str) -> _Change:
    return lambda message: {**message, "role": role} if message["role"] in old else message


def _as_one_text(message: Message) -> Message:
    content = message.get("content")
    return {**message, "content": "".join(content)} if isinstance(content, Parts) else message


def _as_parts(message: Message) -> Message:
    if not isinstance(content := message.get("content"), str | Parts):
        return message
    return {
        **message,
        "content": _ListedParts.of([content] if isinstance(content, str) else content),
    }


def _several_as_parts(message: Message) -> Message:
    several = isinstance(message.get("content"), Parts) and message["role"] in ("user", "assistant")
    return _as_parts(message) if several else _as_one_text(message)


def _empty_as(content: str | None) -> _Change:
    def change(message: Message) -> Message:
        is_empty = message["role"] == "assistant" and not message.get("content")
        if is_empty and (content is not None or "tool_calls" in message):
            return {**message, "content": content}
        return message

    return change


def _with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        {**c, "function": {**c["function"], "arguments": convert(c["function"]["arguments"])}}
        for c in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


def _as_objects(message: Message) -> Message:
    return _with_arguments(message, lambda value: parsed(value, "'arguments'"))


def _as_json_texts(message: Message) -> Message:
    if message["role"] in TOOL_ROLES and not isinstance(message["content"], Parts):
        message = {**message, "content": _json_text(message["content"])}
    return _with_arguments(message, _json_text)


def _json_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
