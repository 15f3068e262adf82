"""Renders a tokenizer's chat template as Transformers does, in Jinja's sandbox."""

from __future__ import annotations

import json
import re
import threading
import time
from collections.abc import Callable, Mapping
from datetime import date
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, runtime, sandbox

from tokenmill.core.errors import ConfigError, DataError
from tokenmill.prepare.conversations.messages import Conversation

# What `{% generation %}` blocks put around their text. Unicode sets these aside for such use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_MAX_SECONDS = 10
_MAX_REPEAT = 1 << 20
_OF_DICTS = frozenset(dir(dict))
_OF_LOOPS = frozenset(("first", "last", "index", "index0", "length"))


class _Generation(ext.Extension):
    tags = {"generation"}  # noqa: RUF012 - Jinja's interface.

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_marked", [nodes.Name("_marks", "load")])
        return nodes.CallBlock(call, [], [], body).set_lineno(line)

    def _marked(self, marks: bool, caller: Callable[[], str]) -> str:
        return f"{_OPEN}{caller()}{_CLOSE}" if marks else caller()


class _TooSlow(Exception):
    """It ends the build: skipping each record would take as long again."""


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """The sandbox keeps a template from reaching Python. This keeps it from running for ever."""

    intercepted_binops = frozenset(("*", "**"))
    clock = threading.local()

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Two common cases need none of the sandbox's checks, which take half of a rendering."""
        if type(obj) is dict and attribute in obj and attribute not in _OF_DICTS:
            return obj[attribute]
        if type(obj) is runtime.LoopContext and attribute in _OF_LOOPS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if time.thread_time() > self.clock.deadline:
            raise _TooSlow(f"ran for more than {_MAX_SECONDS} seconds on one conversation")
        return super().call(*args, **kwargs)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(x) if hasattr(x, "__len__") else abs(x) for x in (left, right)]
        if sizes[0] * sizes[1] > _MAX_REPEAT or (operator == "**" and sizes[1] > 64):
            raise jinja2.TemplateError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    """`variables` hold the special tokens and what the user set. `strftime_now` gives `day`."""

    def __init__(self, source: str, variables: Mapping[str, Any], day: date | None) -> None:
        self.source, self.variables = source, variables
        extensions = [_Generation, ext.loopcontrols]
        self._sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self._sandbox.filters["tojson"] = _to_json
        try:
            names: dict[str, Any] = {"raise_exception": _refuse}
            names |= {"strftime_now": day.strftime} if day else {}
            self._template = self._sandbox.from_string(source, names)
            self._template.globals = dict(self._template.globals)  # Each rendering copies them.
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template, line {error.lineno}: {error.message} "
                "Give a valid one with --chat-template."
            ) from None

    def render(self, conversation: Conversation, *, prompt: bool = False) -> str:
        """With `prompt`, the text ends where the assistant would begin."""
        return self._render(conversation, add_generation_prompt=prompt, _marks=False)

    def generation_blocks(self, conversation: Conversation, text: str) -> list[tuple[int, int]]:
        """Where the template's `{% generation %}` blocks lie in `text`, its rendering."""
        if "endgeneration" not in self.source:
            return []
        marked = self._render(conversation, add_generation_prompt=False, _marks=True)
        if marked.replace(_OPEN, "").replace(_CLOSE, "") != text:
            return []  # The text has such characters itself. Its turns are found without them.
        blocks = enumerate(re.finditer(f"{_OPEN}[^{_CLOSE}]*{_CLOSE}", marked))
        return [(block.start() - 2 * n, block.end() - 2 * n - 2) for n, block in blocks]

    def _render(self, conversation: Conversation, **switches: bool) -> str:
        names = {"documents": None, **self.variables, **(conversation.variables or {}), **switches}
        names |= {"messages": conversation.messages, "tools": conversation.tools}
        self._sandbox.clock.deadline = time.thread_time() + _MAX_SECONDS
        try:
            return self._template.render(names)
        except _TooSlow as error:
            raise ConfigError(f"The chat template {error}. Give another.") from None
        except Exception as error:  # A template is a program, and may fail in any way.
            raise DataError(f"the chat template fails on it ({error})") from None
