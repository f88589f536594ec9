"""Check a conversation's messages, and put them in the form that chat templates take."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from raysharded.training.fields import Fields
from raysharded.training.masks import turn_switch

MAX_MESSAGES = 4096

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    "human": "user",
    "developer": "system",
    "observation": "tool",
    "tool_response": "tool",
}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_REFUSED = {
    "function_call": "Write it under tool_calls",
    **dict.fromkeys(("images", "audio"), "Only text can be learned"),
}
_PLAIN = frozenset(("role", "from", "content", "value"))


def read_messages(
    given: list[Any], system: str, learn_from: int
) -> tuple[list[dict[str, Any]], list[int]]:
    """The messages, and the places of those to learn: by default, answers from `learn_from` on."""
    if len(given) > MAX_MESSAGES:
        raise ValueError(f"the conversation has over {MAX_MESSAGES} messages")
    messages, answers = [], []
    for index, each in enumerate(given):
        message = _message(fields := Fields(each, f"message {index + 1}"))
        if index == 0 and system:
            if message["role"] != "system":
                messages.append({"role": "system", "content": system})
            elif system.strip() not in message["content"]:
                # Most templates take one system turn, and drop or refuse a second.
                message["content"] = "\n\n".join(filter(None, (system, message["content"])))
        switch = turn_switch(fields, message["role"])
        wanted = index >= learn_from if switch is None else switch
        said = message["content"].strip() or "tool_calls" in message
        if message["role"] == "assistant" and messages and wanted and said:
            answers.append(len(messages))
        messages.append(message)
    return messages, answers


def history_messages(history: list[Any]) -> list[dict[str, Any]]:
    """From the pairs of question and answer that come before an instruction."""
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise ValueError("history must list pairs of a question and its answer")
    return [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(fields: Fields) -> dict[str, Any]:
    role = _ROLES.get(stated := fields.text("role", "from").strip().lower())
    if role is None:
        raise ValueError(
            f"{fields.what} has the role {stated!r:.40}, not system, user, assistant or tool"
        )
    if fields.values.keys() <= _PLAIN:
        return {"role": role, "content": fields.text("content", "value")}
    for name in fields.filled(_REFUSED):
        raise ValueError(f"{fields.what} has {name}. {_REFUSED[name]}")
    calls = fields.listed("tool_calls") if fields.filled(["tool_calls"]) else []
    content = fields.text("content", "value", default="" if calls else None)
    message: dict[str, Any] = {"role": role, "content": content}
    message |= {
        name: fields.text(name) for name in ("name", "tool_call_id") if name in fields.values
    }
    if fields.first(_REASONING_FIELDS):
        message["reasoning_content"] = fields.text(*_REASONING_FIELDS)
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    return message


def _call(call: Any) -> dict[str, Any]:
    """Templates take arguments as a mapping, and would quote a string once more."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise ValueError(f"the tool call {call!r:.60} has no function")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise ValueError(f"a tool call's arguments are not JSON: {arguments!r:.60}") from None
    return {**call, "function": {**function, "arguments": arguments}}
