"""Checks a row's messages and tools. They are kept as JSON text, since they may have any further keys."""

import json
from typing import Any

from anychip.recipes.data.cells import JsonNumber, UnusableValue, as_text, is_blank

_ROLES = {"human": "user", "gpt": "assistant"}
_MESSAGES = 'Give a list such as [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}].'
_TOOLS = 'Give a list such as [{"type": "function", "function": {"name": ..., "parameters": ...}}], or --no-tools.'


def as_chat(value: object) -> str:
    messages = _messages(value)
    if not any(message["role"] == "assistant" for message in messages):
        raise UnusableValue("no message from the assistant", "Add the answer to learn, or remove the row.")
    return _stored(messages)


def as_prompt(value: object) -> str:
    """Read the messages before a completion. A text is the user's message."""
    return _stored(_messages(value) if isinstance(value, list) else [{"role": "user", "content": as_text(value)}])


def as_completion(value: object) -> str:
    return as_chat(value if isinstance(value, list) else [{"role": "assistant", "content": as_text(value)}])


def as_tools(value: object) -> str:
    """Read a list of tools' definitions, or nothing. The list, or each of them, may be JSON text."""
    tools = [] if is_blank(value) else _parsed(value, _TOOLS) or []
    tools = [_parsed(tool, _TOOLS) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise UnusableValue("no list of tools", _TOOLS)
    return _stored(_without_gaps(_with_numbers(tools))) if tools else ""


def _stored(value: object) -> str:
    return as_text(json.dumps(value, ensure_ascii=False, default=str))


def _parsed(value: object, shape: str) -> Any:
    try:
        return json.loads(as_text(value)) if isinstance(value, str) or value is None else value
    except (json.JSONDecodeError, RecursionError):
        raise UnusableValue("text that is not JSON", shape) from None


def _messages(value: object) -> list[dict[str, Any]]:
    messages = _parsed(value, _MESSAGES)
    if not (messages and isinstance(messages, list) and all(isinstance(message, dict) for message in messages)):
        raise UnusableValue("no list of messages", _MESSAGES)
    return list(map(_message, messages))


def _message(message: dict[str, Any]) -> dict[str, Any]:
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    if not isinstance(role, str):
        raise UnusableValue("a message without a role and a text", _MESSAGES)
    role = role.strip().lower()
    named = ("role", "content", "from", "value")
    others = {key: _with_numbers(item) for key, item in message.items() if item is not None and key not in named}
    if isinstance(calls := others.get("tool_calls"), str):
        calls = others["tool_calls"] = _parsed(calls, _MESSAGES) if calls.strip() else []
    if calls and not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise UnusableValue("tool_calls that are no list of objects", 'Give each as {"function": {"name": ...}}.')
    text = "" if content is None and (calls or role == "tool") else _content(content, role)
    return {"role": _ROLES.get(role, role), "content": text, **dict(sorted(others.items()))}


def _content(content: object, role: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and content and all(_is_text_part(part) for part in content):
        return "".join(part["text"] for part in content)
    if role == "tool":  # A tool returns data.
        return _stored(_with_numbers(content))
    if isinstance(content, list):
        raise UnusableValue("a message with parts that are not text", "Remove them, or train with a script.")
    raise UnusableValue("a message without a role and a text", _MESSAGES)


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _with_numbers(value: object) -> Any:
    """Turn each `JsonNumber` back into a number, as a tool's arguments need."""
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    return json.loads(value) if isinstance(value, JsonNumber) else value


def _without_gaps(schema: object) -> object:
    """Drop the nulls that a table's export leaves for other tools' keys. In a schema only a default can be null."""
    if isinstance(schema, dict):
        return {key: _without_gaps(item) for key, item in schema.items() if item is not None or key == "default"}
    return list(map(_without_gaps, schema)) if isinstance(schema, list) else schema
