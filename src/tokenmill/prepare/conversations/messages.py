"""OpenAI's, ShareGPT's and TRL's layouts of a conversation, as one form of message."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.core.errors import DataError
from tokenmill.core.text import excerpt
from tokenmill.prepare.layouts.base import as_text, joined_prompt

Message = dict[str, Any]

MESSAGE_KEYS = ("messages", "conversations", "conversation")
SIDE_KEYS = ("system", "tools", "functions", "chat_template_kwargs")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
    "system": "system",
}
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Conversation:
    """A message has no null values. Its content is a text, a `Parts`, or a tool's JSON."""

    messages: list[Message]
    trained: frozenset[int] = frozenset()  # The numbers of the answers that have loss.
    tools: list[Any] | None = None
    variables: Mapping[str, Any] | None = None


class Parts(list[str]):
    """A content that came as several texts."""


def conversation_of(
    record: Mapping[str, Any], key: str, prompt_keys: Sequence[str], side: Mapping[str, Any]
) -> Conversation:
    """The messages under `prompt_keys`, which have no loss, and then those under `key`.

    `side` has a value, or None, for each of `SIDE_KEYS`.
    """
    given = [_json_messages(record[name]) for name in prompt_keys]
    if any(isinstance(value, list) for value in given):
        prompt = [m for name in prompt_keys for m in _listed(record[name], name, "user")]
    else:
        text = joined_prompt(record, prompt_keys)
        prompt = [{"role": "user", "content": text}] if text else []
    listed = [*prompt, *_listed(record[key], key, "assistant" if prompt_keys else None)]
    messages = [_message(each, number) for number, each in enumerate(listed, 1)]
    answers = [n for n in range(len(prompt), len(listed)) if messages[n]["role"] == "assistant"]
    if not answers:
        roles = excerpt(", ".join(dict.fromkeys(m["role"] for m in messages[len(prompt) :])))
        raise DataError(f"no message has the role 'assistant', so nothing would have loss: {roles}")
    trained = [n for n in answers if _has_loss(listed[n], n + 1)]
    if not trained:
        raise DataError("every answer has the weight 0, so nothing would have loss")
    if system := side["system"]:
        opening = {"role": "system", "content": as_text(system, "'system'")}
        if messages[0] != opening:
            messages, trained = [opening, *messages], [n + 1 for n in trained]
    variables = parsed(side["chat_template_kwargs"] or {}, "'chat_template_kwargs'")
    if not isinstance(variables, Mapping):
        raise DataError("'chat_template_kwargs' is not an object")
    return Conversation(messages, frozenset(trained), _tools(side), variables)


def parsed(value: Any, place: str) -> Any:
    """`value`, or what it spells if it is JSON stored as text."""
    if not isinstance(value, str):
        return value
    try:
        found = json.loads(value)
        json.dumps(found, ensure_ascii=False).encode()  # An escape can spell a lone surrogate.
    except (ValueError, RecursionError) as error:
        hint = "; write it with json.dumps, not str" if "{'" in value[:20] else ""
        raise DataError(f"{place} is text, and not JSON ({error}{hint})") from None
    return found


def _json_messages(value: Any) -> Any:
    """The messages that a text spells as JSON. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            found = parsed(value, "")
        except DataError:
            if value.lstrip().startswith(("[{'role'", "[{'content'", "[{'from'")):
                parsed(value, "a list of messages")
            return value
        if found and all(isinstance(m, dict) and ("role" in m or "from" in m) for m in found):
            return found
    return value


def _listed(value: Any, key: str, role_of_text: str | None) -> list[Any]:
    value = _json_messages(value)
    if isinstance(value, str) and role_of_text:
        return [{"role": role_of_text, "content": value}] if value or role_of_text != "user" else []
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parsed(value, repr(key))
    if isinstance(value, Mapping) and role_of_text:  # LLaMA-Factory's `chosen` is one message.
        return [value]
    if not isinstance(value, list):
        raise DataError(f"{key!r} is not a list of messages")
    return [_json_message(each) for each in value]


def _json_message(value: Any) -> Any:
    is_object = isinstance(value, str) and value.lstrip().startswith("{")
    return parsed(value, "a message") if is_object else value


def _message(given: object, number: int) -> Message:
    place = f"message {number}"
    # Parquet gives every message every key, as null, and templates ask which keys there are.
    items = given.items() if isinstance(given, Mapping) else ()
    message = {key: value for key, value in items if value is not None}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
    for other in ("value", "text"):
        if "content" not in message and other in message:
            message["content"] = message.pop(other)
    if not isinstance(role := message.get("role"), str):
        raise DataError(f"{place} is not an object with 'role' and 'content'")
    message["role"] = _ROLES.get(role.strip().lower(), role)
    message.pop("weight", None)

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role in ("function_call", "tool_call") and not calls:
        calls = as_text(message.pop("content", None), f"the call in {place}")
    if calls := parsed(calls or [], f"the call in {place}"):
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(each, place) for each in listed]

    if isinstance(content := message.get("content"), list) and _are_parts(content, message):
        _read_parts(message, place)
    reasoning = next((message[key] for key in REASONING_KEYS if key in message), None)
    if reasoning is not None:  # Under the names that transformers gives it.
        text = as_text(reasoning, f"the reasoning of {place}")
        message |= {"reasoning_content": text, "thinking": text}
        message |= {"reasoning": text} if "reasoning" in message else {}
    content = message.get("content")
    if content is None and (calls or reasoning):
        return message
    if not isinstance(content, Parts) and not (message["role"] == "tool" and content is not None):
        as_text(content, f"'content' of {place}")
    return message


def _are_parts(content: list[Any], message: Message) -> bool:
    """A tool may also answer with a list of its own."""
    texts = all(isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS for part in content)
    return message["role"] != "tool" or (texts and bool(content))


def _read_parts(message: Message, place: str) -> None:
    texts = Parts()
    for part in message["content"]:
        part = part if isinstance(part, Mapping) else {"text": part}
        kind = part.get("type") or "text"
        if kind == "thinking":
            thought = as_text(part.get("thinking"), f"the reasoning of {place}")
            message["reasoning_content"] = message.get("reasoning_content", "") + thought
        elif kind in _TEXT_PARTS:
            texts.append(as_text(part.get("text"), f"a part of {place}"))
        else:
            raise DataError(f"{place} has a part of type {excerpt(str(kind))}, and not only text")
    message["content"] = texts if len(texts) > 1 else "".join(texts)


def _call(given: Any, place: str) -> dict[str, Any]:
    call = parsed(given, f"a call in {place}")
    call = _present(call) if isinstance(call, Mapping) else {}
    if "function" not in call:
        call = {key: call.pop(key) for key in ("id", "type") if key in call} | {"function": call}
    function = _present(call["function"]) if isinstance(call["function"], Mapping) else {}
    if not (isinstance(function.get("name"), str) and function["name"].strip()):
        raise DataError(f"a call in {place} is not an object with 'name' and 'arguments'")
    if "arguments" not in function:
        function["arguments"] = function.pop("parameters", None)
    function["arguments"] = function["arguments"] or {}
    parsed(function["arguments"], f"'arguments' in {place}")
    return {**call, "type": call.get("type", "function"), "function": function}


def _present(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _has_loss(message: Mapping[str, Any], number: int) -> bool:
    weight = message.get("weight")
    if weight not in (None, 0, 1):
        raise DataError(f"the weight of message {number} is {weight!r:.20}, and not 0 or 1")
    return weight != 0


def _tools(record: Mapping[str, Any]) -> list[Any] | None:
    tools = parsed(record["tools"] or record["functions"] or [], "'tools'") or []
    listed = [parsed(each, "a tool") for each in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(each, Mapping) for each in listed):
        raise DataError("'tools' is not a list of objects")
    return [_without_null_parameters(each) for each in listed] or None


def _without_null_parameters(schema: Any) -> Any:
    """Data that was once in Arrow gives each tool the others' parameters, as null."""
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: _without_null_parameters(
            _present(value) if key == "properties" and isinstance(value, Mapping) else value
        )
        for key, value in schema.items()
    }


def without_nulls(value: Any) -> Any:
    """A value of a columnar file, without the keys that only other rows have."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in _present(value).items()}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
