"""Renders a tokenizer's chat template as Transformers does, in Jinja's sandbox."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, sandbox

from tokenmill.core.errors import ConfigError, DataError

# What `{% generation %}` blocks put around their text. Unicode sets these aside for such use.
OPEN, CLOSE = "\ufdd0", "\ufdd1"
_MAX_SECONDS = 10
_MAX_REPEAT = 1 << 20


class _Generation(ext.Extension):
    tags = {"generation"}  # noqa: RUF012 - Jinja's interface.

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_marked", [nodes.Name("_marks", "load")])
        return nodes.CallBlock(call, [], [], body).set_lineno(line)

    def _marked(self, marks: bool, caller: Callable[[], str]) -> str:
        return f"{OPEN}{caller()}{CLOSE}" if marks else caller()


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """The sandbox keeps a template from reaching Python. This keeps it from running for ever."""

    intercepted_binops = frozenset(("*", "**"))
    clock = threading.local()

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if time.thread_time() > self.clock.deadline:
            raise jinja2.TemplateError(f"it ran for more than {_MAX_SECONDS} seconds")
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
    """There is no `strftime_now`: with it, a corpus would depend on the day it was built."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        extensions = [_Generation, ext.loopcontrols]
        self._sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self._sandbox.filters["tojson"] = _to_json
        try:
            names = {"raise_exception": _refuse, **special_tokens}
            self._template = self._sandbox.from_string(source, names)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template, line {error.lineno}: {error.message} "
                "Give a valid one with --chat-template."
            ) from None
        self.marks_turns = "endgeneration" in source

    def render(
        self, messages: list[Any], tools: Any, *, prompt: bool = False, marks: bool = False
    ) -> str:
        """With `prompt`, the text ends where the assistant would begin."""
        self._sandbox.clock.deadline = time.thread_time() + _MAX_SECONDS
        try:
            return self._template.render(
                messages=messages, tools=tools, add_generation_prompt=prompt, _marks=marks
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise DataError(f"the chat template fails on it ({error})") from None
