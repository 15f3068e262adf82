"""Where an assistant's turn begins and ends, given where its texts lie.

A turn begins where the model would be prompted. It ends with an end token, which is learned from
how the template closes an answer when more follows, and when nothing does.
"""

from __future__ import annotations

import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby

from tokenmill.core.errors import DataError
from tokenmill.prepare.conversations.marks import Extent, Located, Locator
from tokenmill.prepare.conversations.messages import Conversation, Message
from tokenmill.prepare.conversations.template import ChatTemplate

_TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]+\]"  # What looks like a special token, in any vocabulary.
_QUESTION: Message = {"role": "user", "content": "question"}
_ANSWER: Message = {"role": "assistant", "content": "answer"}
_THOUGHT: Message = {**_ANSWER, "reasoning_content": "thought", "thinking": "thought"}
_FUNCTION = {"name": "look", "arguments": {"at": "it"}}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "123456789", "type": "function", "function": _FUNCTION}],
}
_RESULT: Message = {"role": "tool", "content": "found", "name": "look", "tool_call_id": "123456789"}
_SYSTEM: Message = {"role": "system", "content": "rules"}


@dataclass(frozen=True)
class Turns:
    text: str  # With the end token that the template did not write after a last answer.
    spans: list[tuple[int, int]]  # Those with loss, in order.
    cut_reasoning: int  # The number of answers that the template cut reasoning from.
    leaves_out_tools: bool  # Whether the list of tools has no effect on the text.


class _Text:
    """A whole rendering, with its extents by message."""

    def __init__(self, located: Located) -> None:
        self.located, self.text = located, located.rendering.text
        self.messages = located.conversation.messages
        self.extents = located.rendering.extents
        self._starts = [extent.start for extent in self.extents]
        # What prompting has shown, so that a long conversation is not rendered for each turn.
        self.starts: dict[tuple[str, str], int] = {}
        self.of: dict[int, list[Extent]] = defaultdict(list)
        for extent in self.extents:
            self.of[self.owner(extent)].append(extent)

    def owner(self, extent: Extent) -> int:
        return self.located.texts[extent.number].message

    def within(self, start: int, stop: int) -> list[Extent]:
        return self.extents[bisect_left(self._starts, start) : bisect_left(self._starts, stop)]

    def runs_of(self, index: int) -> list[list[Extent]]:
        """One, unless the template puts a tool's answer between a call and the words beside it."""
        if not (own := self.of[index]):
            return [[]]
        between = groupby(self.within(own[0].start, own[-1].stop), self.owner)
        return [list(run) for owner, run in between if owner == index]

    def next_start(self, position: int) -> int:
        after = bisect_left(self._starts, position)
        return self._starts[after] if after < len(self._starts) else len(self.text)

    def gap_after(self, index: int) -> str:
        """What the template writes between message `index` and the next text."""
        stop = self.of[index][-1].stop
        return self.text[stop : self.next_start(stop)]


class TurnFinder:
    def __init__(self, template: ChatTemplate, special_tokens: Collection[str]) -> None:
        self._template, self._locator = template, Locator(template, special_tokens)
        self._tag = re.compile(f"{_any_of(special_tokens)}|{_TAG}")
        self._openers: set[str] = set()
        self._answer_end: str | None = None  # Where more follows.
        self._last_end: str | None = None  # None if the template writes none.
        self._call_end: str | None = None
        self._inner_tags: set[str] = set()  # Those after which an answer goes on.
        self._has_prompt = True
        self.sample = ""  # The rendering of a question and its answer.
        self._known_starts: dict[tuple[str, str], int] = {}  # By the role before, and the gap.
        self._learn()
        answer_ends = _any_of(filter(None, (self._answer_end, self._last_end)))
        call_end = _any_of(filter(None, [self._call_end]))
        self._end = re.compile(answer_ends)
        # A call's own end may be followed by the answers'.
        self._end_of_call = re.compile(
            rf"{answer_ends}|(?:{call_end})(?:(?:\s|{_TAG})*?(?:{answer_ends}))?"
        )
        self._locator.keep_in_texts(tuple(filter(None, (self._answer_end, self._last_end))))

    @property
    def end_tokens(self) -> list[str]:
        """Those at which generation should stop, that of a last answer first."""
        ends = dict.fromkeys((self._last_end, self._answer_end, self._call_end))
        return [end for end in ends if end and end not in self._inner_tags]

    def _probe(self, *messages: Message) -> _Text | None:
        for opening in ([], [_SYSTEM]):
            with suppress(DataError):
                return _Text(self._locator.locate(Conversation([*opening, *messages])))
        return None

    def _learn(self) -> None:
        if (short := self._probe(_QUESTION, _ANSWER)) is None:
            return  # Each record will say what the template has against it.
        self.sample = short.text
        asked = replace(short.located.conversation, messages=short.messages[:-1])
        with suppress(DataError):
            render = self._template.render
            self._has_prompt = render(asked, prompt=True) != render(asked)
        opening = re.match(rf"(?:\s|{self._tag.pattern})*", short.text)
        self._openers = set(self._tag.findall(opening[0] if opening else ""))
        self._openers -= {self._template.variables.get("eos_token")}

        last = short.gap_after(len(short.messages) - 1)
        long = self._probe(_QUESTION, _ANSWER, _QUESTION, _ANSWER) or short
        more = long.gap_after(len(short.messages) - 1)
        shared = self._closers(self._shared(more, last))
        self._answer_end = shared[-1] if shared else next(iter(self._tag.findall(more)), None)
        self._last_end = shared[-1] if shared else next(reversed(self._closers(last)), None)
        self._learn_calls()
        probes = [long]
        if thought := self._probe(_QUESTION, _THOUGHT):
            self._inner_tags = self._tags_inside_last(thought) - {self._last_end}
            probes.append(thought)
        if twice := self._probe(_QUESTION, {**_CALL, "tool_calls": _CALL["tool_calls"] * 2}):
            self._inner_tags |= self._tags_inside_last(twice) - {self._last_end, self._answer_end}
        with suppress(DataError):
            self._known_starts = dict(each for text in probes for each in self._starts_in(text))

    def _tags_inside_last(self, text: _Text) -> set[str]:
        own = text.of[len(text.messages) - 1]
        return set(self._tag.findall(text.text, own[0].start, own[-1].stop))

    def _learn_calls(self) -> None:
        if (answered := self._probe(_QUESTION, _CALL, _RESULT)) is None:
            return
        index = len(answered.messages) - 2
        more = answered.gap_after(index)
        if self._answer_end and self._answer_end in more:
            return
        pending = self._probe(_QUESTION, _CALL)
        shared = self._shared(more, pending.gap_after(index) if pending else "")
        closers = self._closers(shared)
        if self._last_end and closers:
            self._call_end = closers[-1]
        else:
            self._call_end = next(iter(self._tag.findall(more, len(shared))), None)

    def _starts_in(self, text: _Text) -> Iterable[tuple[tuple[str, str], int]]:
        for index, message in enumerate(text.messages):
            if message["role"] == "assistant":
                before = text.of[index - 1][-1]
                gap = text.text[before.stop : text.of[index][0].start]
                yield ("user", gap), len(self._shared(gap, self._prompt_after(text, index, before)))

    def _closers(self, text: str) -> list[str]:
        """The tags of `text`, up to where it opens another turn."""
        tags = self._tag.findall(text)
        return tags[: next((n for n, tag in enumerate(tags) if n and tag in self._openers), None)]

    def _shared(self, text: str, other: str) -> str:
        """The beginning that both have, without half a tag."""
        length = len(os.path.commonprefix([text, other]))  # noqa: RUF071 - they are no paths.
        for tag in self._tag.finditer(text, max(length - 64, 0), length + 64):
            if tag.start() < length < tag.end():
                return text[: tag.start()]
        return text[:length]

    def find(self, conversation: Conversation) -> Turns:
        """A `DataError` says why a conversation cannot be masked rightly."""
        text = _Text(self._locator.locate(conversation))
        blocks = self._template.generation_blocks(text.located.conversation, text.text)
        spans, stop, added = [], 0, ""
        for index, message in enumerate(text.messages):
            if message["role"] != "assistant":
                continue
            for number, run in enumerate(text.runs_of(index)):
                floor = stop
                start = run[0].start if number else max(self._start(text, index), floor)
                stop, added = self._stop(text, index, run[-1].stop if run else start)
                if run:
                    start, stop = self._as_marked(blocks, run, floor, start, stop)
                if text.within(start, stop) != run:
                    raise DataError(
                        f"the chat template mixes message {index + 1} with another, so its turn "
                        "cannot be told apart"
                    )
                if index in conversation.trained:
                    spans.append((start, stop + len(added)))
        return Turns(text.text + added, spans, len(text.located.cut), self._ignores_tools(text))

    def _as_marked(
        self, blocks: list[tuple[int, int]], run: list[Extent], floor: int, start: int, stop: int
    ) -> tuple[int, int]:
        """`{% generation %}` has the say on a turn's edges, as long as it leaves nothing out."""
        own = [(a, b) for a, b in blocks if a < run[-1].stop and b > run[0].start]
        if own and floor <= own[0][0] <= run[0].start:
            start = own[0][0]
        if own and own[-1][1] >= run[-1].stop and not self.end_tokens:
            stop = own[-1][1]
        return start, stop

    def _ignores_tools(self, text: _Text) -> bool:
        conversation = text.located.conversation
        if conversation.tools:
            with suppress(DataError):
                return self._template.render(replace(conversation, tools=None)) == text.text
        return False

    def _start(self, text: _Text, index: int) -> int:
        if own := text.of[index]:
            limit = own[0].start
        else:
            later = (text.of[n] for n in range(index + 1, len(text.messages)))
            limit = next((extents[0].start for extents in later if extents), len(text.text))
        earlier = (e for n in reversed(range(index)) for e in text.of[n][::-1] if e.stop <= limit)
        before = next(earlier, None)
        origin = before.stop if before else 0
        gap = text.text[origin:limit]
        key = text.messages[index - 1]["role"], gap
        if (known := self._known_starts.get(key, text.starts.get(key))) is None:
            prompt = self._prompt_after(text, index, before)
            known = text.starts[key] = len(self._shared(gap, prompt))
        content = text.messages[index].get("content")
        switch = isinstance(content, str) and self._locator.switches.match(content.lstrip())
        # The prompt may write `<think>` too, but here it is part of the answer.
        if switch and switch[0] in gap and switch[0] not in gap[known:]:
            return origin + gap.rindex(switch[0])
        return origin + known

    def _prompt_after(self, text: _Text, index: int, before: Extent | None) -> str:
        """What follows the text `before`, where the model is asked for message `index`."""
        marked, texts = text.located.marked, text.located.texts
        messages, rendering = marked.messages[:index], None
        if self._has_prompt and messages:
            with suppress(DataError):
                asked = replace(marked, messages=messages)
                rendering = self._locator.render(asked, texts, prompt=True)
        if rendering is None:  # A plain answer then shows where the header ends.
            rendering = self._locator.render_with_answer(replace(marked, messages=messages), texts)
        number = before.number if before else None
        origin = max((e.stop for e in rendering.extents if e.number == number), default=0)
        return rendering.text[origin:]

    def _stop(self, text: _Text, index: int, position: int) -> tuple[int, str]:
        """Where the turn ends, and the end token to add if the template has written none."""
        limit, calls = text.next_start(position), "tool_calls" in text.messages[index]
        if end := (self._end_of_call if calls else self._end).search(text.text, position, limit):
            return end.end(), ""
        usual = (calls and self._call_end) or self._answer_end or self._last_end
        if index == len(text.messages) - 1:
            closers = self._closers(text.text[position:]) if self._last_end else []
            if closers and not calls:
                return text.text.index(closers[-1], position) + len(closers[-1]), ""
            return len(text.text), usual or ""
        after = [text.owner(extent) for extent in text.within(limit, limit + 1)]
        between = [n for n in range(index + 1, min(after, default=0)) if not text.of[n]]  # Empty.
        if usual and after and not between and text.messages[after[0]]["role"] == "assistant":
            return limit, ""  # The template makes one turn of both.
        closing = self._shared(text.text[position:limit], self._closing(text, index)).rstrip()
        if not usual or (self._last_end and self._tag.search(closing)):
            return position + len(closing), ""
        if end := self._tag.search(text.text, position + len(closing), limit):
            return end.end(), ""
        raise DataError(f"the chat template writes no token that ends message {index + 1}")

    def _closing(self, text: _Text, index: int) -> str:
        """What follows message `index` where it is the last."""
        marked, texts = text.located.marked, text.located.texts
        ending = self._locator.render(replace(marked, messages=marked.messages[: index + 1]), texts)
        own = [extent.stop for extent in ending.extents if texts[extent.number].message == index]
        return ending.text[own[-1] :] if own else ""


def _any_of(tokens: Iterable[str]) -> str:
    longest_first = sorted(set(tokens), key=lambda token: (-len(token), token))
    return "|".join(map(re.escape, longest_first)) or "(?!)"
