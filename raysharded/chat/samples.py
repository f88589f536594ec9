"""Small conversations, whose rendering shows what a chat template does."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from raysharded.chat.messages import Json
from raysharded.errors import InputError
from raysharded.tokenization.chat_template import Chat
from raysharded.tokenization.prompts import PromptReader

TOOL_NAME = "probe"
RESULT = "Done."


def render(
    reader: PromptReader,
    messages: Sequence[Json],
    tools: Sequence[Json] = (),
    /,
    add_generation_prompt: bool = True,
    **variables: Any,
) -> str:
    """Empty if the template raises."""
    with suppress(InputError):
        chat = Chat(messages, tools, add_generation_prompt, variables=variables)
        return reader.need_tokenizer().unescape(reader.render_chat(chat).text)
    return ""


def render_calls(reader: PromptReader, *arguments: Json | str, **fields: str) -> str:
    """An assistant's message with those calls and `fields`, and the calls' results."""
    ids = [str(number) * 9 for number in range(len(arguments))]
    calls = [
        {"id": id_, "type": "function", "function": {"name": TOOL_NAME, "arguments": given}}
        for id_, given in zip(ids, arguments, strict=True)
    ]
    results = [message("tool", RESULT, tool_call_id=id_) for id_ in ids]
    messages = [message("user", "Go."), message("assistant", "", tool_calls=calls) | fields]
    offered = tool(TOOL_NAME, key={"type": "string", "description": "A."})
    return render(reader, [*messages, *results], [offered])


def message(role: str, content: str, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


def tool(name: str, **properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties}
    function = {"name": name, "description": "A probe.", "parameters": parameters}
    return {"type": "function", "function": function}
