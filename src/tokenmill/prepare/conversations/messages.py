"""OpenAI's, ShareGPT's and TRL's layouts of a conversation, as one form of message."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from tokenmill.core.errors import DataError
from tokenmill.core.text import excerpt
from tokenmill.prepare.layouts.base import joined_prompt
from tokenmill.readers.records import as_text

Message = dict[str, Any]

MESSAGE_KEYS = ("messages", "conversations", "conversation")
SIDE_KEYS: tuple[str, ...] = (
    "system",
    "system_prompt",
    "history",
    "tools",
    "functions",
    "documents",
)
SIDE_KEYS += ("chat_template_kwargs",)
RESULT = "tool result"  # The role of ShareGPT's, until it is known what the template calls it.
TOOL_ROLES = ("tool", "function", "observation", "function_response", RESULT)
CALL_TEXT = "function_calls"  # OLMo's key for calls that are spelled out.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(TOOL_ROLES, RESULT),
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
    odd_weights: int = 0  # Answers of another weight than 0 or 1.


class Parts(list[str]):
    """A content that came as several texts."""


def conversation_of(
    record: Mapping[str, Any], key: str, prompt_keys: Sequence[str], side: Mapping[str, Any]
) -> Conversation:
    """The messages under `prompt_keys`, which have no loss, and then those under `key`.

    `side` has a value, or None, for each of `SIDE_KEYS`.
    """
    earlier = _history(side["history"]) if prompt_keys else []
    prompt, rest = _prompt_and_rest(record, key, prompt_keys)
    listed = [*earlier, *prompt, *rest]
    messages = [_message(each, number) for number, each in enumerate(listed, 1)]
    first = len(earlier) + len(prompt)
    if not any(message["role"] == "assistant" for message in messages[first:]):
        roles = excerpt(", ".join(dict.fromkeys(message["role"] for message in messages[first:])))
        raise DataError(f"no message has the role 'assistant', so nothing would have loss: {roles}")
    weights = {
        n: _weight(listed[n], n + 1)
        for n, message in enumerate(messages)
        if message["role"] == "assistant" and not len(earlier) <= n < first
    }
    if not (trained := [n for n, weight in weights.items() if weight]):
        raise DataError("every answer has the weight 0, so nothing would have loss")
    if system := next((x for x in (side["system"], side["system_prompt"]) if _is_text(x)), None):
        opening = _message({"role": "system", "content": system}, 0)
        if messages[0] != opening:
            messages, trained = [opening, *messages], [n + 1 for n in trained]
    variables = parsed(side["chat_template_kwargs"] or {}, "'chat_template_kwargs'")
    if not isinstance(variables, Mapping):
        raise DataError("'chat_template_kwargs' is not an object")
    if isinstance(side["documents"], list):
        variables = {"documents": side["documents"], **variables}
    tools = _tools(side)
    _drop_foreign_arguments(messages, tools or [])
    odd = sum(weight not in (0, 1) for weight in weights.values())
    return Conversation(messages, frozenset(trained), tools, variables, odd)


def _is_text(value: Any) -> bool:
    """A column of the same name may hold anything else."""
    return bool(value) and (isinstance(value, str) or _are_texts(value))


def _history(value: Any) -> list[Message]:
    """Alpaca's earlier turns, as pairs of a question and its answer."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parsed(value, "'history'")
    if not isinstance(value, list):
        return []
    if all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        return _alternating([text for pair in value for text in pair])
    return value


def _alternating(texts: list[Any]) -> list[Message]:
    roles = cycle(("user", "assistant"))
    return [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]


def _prompt_and_rest(
    record: Mapping[str, Any], key: str, prompt_keys: Sequence[str]
) -> tuple[list[Any], list[Any]]:
    if not prompt_keys:
        return [], _listed(record[key], key)
    given = {name: _json_messages(record[name]) for name in prompt_keys}
    if any(isinstance(value, list) for value in given.values()):
        prompt = [m for name, value in given.items() if value for m in _turns(value, name, "user")]
    else:
        text = joined_prompt(record, prompt_keys)
        prompt = [{"role": "user", "content": text}] if text else []
    rest = _turns(_json_messages(record[key]), key, "assistant")
    asked, said = ([_message(each, n) for n, each in enumerate(x, 1)] for x in (prompt, rest))
    # UltraFeedback's answers begin with their question again, or have it as their last one.
    for at in range(len(said) - len(asked)) if asked else ():
        if said[at : at + len(asked)] == asked:
            return rest[: at + len(asked)], rest[at + len(asked) :]
    if isinstance(record[key], str) and said[0]["role"] != "assistant":  # An answer about JSON.
        return prompt, _turns(record[key], key, "assistant")
    return prompt, rest


def _turns(value: Any, key: str, role: str) -> list[Any]:
    if isinstance(value, list | Mapping):
        return _listed(value, key)
    return [{"role": role, "content": as_text(value, repr(key))}]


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
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        found = parsed(value, "a list of messages")
    except DataError:
        if value.lstrip().startswith(("[{'role'", "[{'content'", "[{'from'")):
            raise
        return value
    listed = found if isinstance(found, list) else [found]
    keys = [each.keys() if isinstance(each, dict) else set() for each in listed]
    are_messages = all(
        each >= {"from", "value"} or ("role" in each and each & {"content", "tool_calls"})
        for each in keys
    )
    return listed if listed and are_messages else value


def _listed(value: Any, key: str) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parsed(value, repr(key))
    if isinstance(value, Mapping):  # One message, or Arrow's list for each key.
        columns = {name: x for name, x in value.items() if isinstance(x, list)}
        if not columns.keys() & {"role", "from"}:
            return [value]
        if len(set(map(len, columns.values()))) == 1:
            return [dict(zip(columns, x, strict=True)) for x in zip(*columns.values(), strict=True)]
    if not isinstance(value, list):
        raise DataError(f"{key!r} is not a list of messages")
    if all(isinstance(each, str) and not each.lstrip().startswith('{"') for each in value):
        return _alternating(value)  # As UltraChat was first published.
    return [_json_message(each) for each in value]


def _json_message(value: Any) -> Any:
    is_object = isinstance(value, str) and value.lstrip().startswith("{")
    return parsed(value, "a message") if is_object else value


def _message(given: object, number: int) -> Message:
    place = f"message {number}"
    # Parquet gives every message every key, as null, and templates ask which keys there are.
    items = given.items() if isinstance(given, Mapping) else ()
    message = {key: value for key, value in items if value is not None}
    # Some templates know a tool's turn by another name, so OpenAI's layout keeps what it has.
    kept = TOOL_ROLES if "role" in message else ()
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
    for other in ("value", "text"):
        if "content" not in message and other in message:
            message["content"] = message.pop(other)
    if not isinstance(role := message.get("role"), str):
        raise DataError(f"{place} is not an object with 'role' and 'content'")
    message["role"] = role if role in kept else _ROLES.get(role.strip().lower(), role)
    message.pop("weight", None)
    if message.get("refusal") and not message.get("content"):
        message["content"] = message.pop("refusal")

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role in ("function_call", "tool_call") and not calls:
        text = as_text(message.pop("content", None), f"the call in {place}")
        thought, tag, calls = text.rpartition("</think>")
        message |= {"content": thought + tag} if tag else {}
    if calls := parsed(calls or [], f"the call in {place}"):
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(each, place) for each in listed]

    if isinstance(content := message.get("content"), list) and _are_parts(content, message):
        _read_parts(message, place)
    thoughts = [message[key] for key in REASONING_KEYS if key in message]
    reasoning = next(filter(None, thoughts), "") if thoughts else None
    if reasoning is not None:  # Under the names that transformers gives it.
        text = as_text(reasoning, f"the reasoning of {place}")
        message |= {"reasoning_content": text, "thinking": text}
        message |= {"reasoning": text} if "reasoning" in message else {}
    content = message.get("content")
    is_answer = message["role"] == "assistant"
    if content is None and is_answer and (calls or reasoning or message.get(CALL_TEXT)):
        return message
    if not isinstance(content, Parts) and not (
        message["role"] in TOOL_ROLES and content is not None
    ):
        as_text(content, f"'content' of {place}")
    return message


def _are_parts(content: list[Any], message: Message) -> bool:
    """A tool may also answer with a list of its own."""
    return message["role"] not in TOOL_ROLES or _are_texts(content)


def _are_texts(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS for part in value)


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
        others = [key for key in function if key not in ("name", "id", "type", "index")]
        if others not in ([], ["parameters"], ["args"], ["input"]):
            raise DataError(f"a call in {place} has {excerpt(str(others[0]))}, and no 'arguments'")
        function["arguments"] = function.pop(others[0]) if others else {}
    function["arguments"] = function["arguments"] or {}
    parsed(function["arguments"], f"'arguments' in {place}")
    return {**call, "type": "function", "function": function}


def _present(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _weight(message: Mapping[str, Any], number: int) -> float:
    if (weight := message.get("weight")) is None:
        return 1
    if not isinstance(weight, int | float) or not weight >= 0:
        raise DataError(f"the weight of message {number} is {weight!r:.20}, and not 0 or 1")
    return weight


def _drop_foreign_arguments(messages: list[Message], tools: list[Any]) -> None:
    """Data that was once in Arrow gives each call the others' arguments, as null."""
    known = {}
    for tool in tools:
        function = tool["function"] if isinstance(tool.get("function"), Mapping) else tool
        if isinstance(schema := function.get("parameters"), Mapping):
            properties = schema.get("properties", schema)
            known[str(function.get("name"))] = properties if isinstance(properties, Mapping) else {}
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        function = call["function"]
        if function["name"] in known and isinstance(arguments := function["arguments"], Mapping):
            own = known[function["name"]]
            function["arguments"] = {
                k: x for k, x in arguments.items() if x is not None or k in own
            }


def _tools(side: Mapping[str, Any]) -> list[Any] | None:
    older = side["functions"]  # OpenAI's first name for them.
    is_list = isinstance(older, list) or (isinstance(older, str) and older.startswith("["))
    key = "functions" if is_list and not side["tools"] else "tools"
    tools = parsed(side[key] or [], repr(key)) or []
    listed = [parsed(each, "a tool") for each in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(each, Mapping) for each in listed):
        raise DataError(f"{key!r} is not a list of objects")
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
