"""`/v1/chat/completions`"""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import Field

from raysharded.config import MAX_LOGPROBS, setting_error
from raysharded.engine.grammar import Grammars, grammar_of, json_rule
from raysharded.engine.request import Output
from raysharded.errors import InputError
from raysharded.runtime import Runtime
from raysharded.serving.protocol.conversation import Conversation, Function, Tool, need_style
from raysharded.serving.protocol.exchange import (
    Exchange,
    GeneratingRequest,
    Json,
    parse_fields,
    spell,
    take_sampling,
)
from raysharded.serving.protocol.tool_styles import CallReader, ToolStyle
from raysharded.serving.service import Service


class ChatRequest(GeneratingRequest, Conversation):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True

    def chosen_tools(self) -> tuple[list[Tool], bool]:
        """Those that the model may call, and whether it must."""
        by_name = {tool.function.name: tool for tool in self.tools}
        if len(by_name) < len(self.tools):
            raise setting_error("tools", "Two tools have the same name.")
        match self.tool_choice:
            case "none":
                return [], False
            case "auto":
                return self.tools, False
            case "required" if self.tools:
                return self.tools, True
            case {"type": "function", "function": {"name": str(name)}} if name in by_name:
                return [by_name[name]], True
        raise setting_error(
            "tool_choice",
            "tool_choice must be 'none' or 'auto' or, with tools, 'required' or a function of "
            f"theirs (got {self.tool_choice!r:.100}).",
        )

    def grammar(self, runtime: Runtime, style: ToolStyle | None) -> str | None:
        (tools, required), answer = self.chosen_tools(), self.response_format.rule
        if style is None:
            return answer and grammar_of(answer)
        if not (answer or required or any(tool.function.strict for tool in tools)):
            return None
        grammars, special = runtime.grammars, runtime.prompts.need_tokenizer().special_tokens
        named = grammars.named_tokens()
        return style.grammar(
            {tool.function.name: _arguments_rule(tool.function, grammars) for tool in tools},
            required,
            several=self.parallel_tool_calls and isinstance(self.tool_choice, str),
            answer=answer,
            named=named,
            asides=set(named.values()) - special,
        )


def _arguments_rule(function: Function, grammars: Grammars) -> str:
    """The first of these that compiles. Models make arguments up if they may, so at first only
    a schema that says so allows others than it lists."""
    schema = {"type": "object"} | function.parameters
    plain = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    candidates = [{"additionalProperties": False} | schema] * plain + [schema]
    candidates += [] if function.strict else [{"type": "object"}]
    *tried, last = (json_rule(candidate, function.strict) for candidate in candidates)
    for rule in tried:
        with suppress(InputError):
            grammars.guide(grammar_of(rule))
            return rule
    return last


class Chat(Exchange):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: bytes, service: Service, runtime: Runtime) -> None:
        fields = parse_fields(body)
        wants_logprobs = fields.pop("logprobs", None)  # Here a switch, and not a count.
        sampling, room = take_sampling(fields, None)
        request = ChatRequest(**fields, logprobs=wants_logprobs)
        if request.top_logprobs and not request.logprobs:
            raise setting_error("top_logprobs", "top_logprobs needs logprobs to be true.")
        if request.logprobs:
            sampling = sampling.model_copy(update={"logprobs": request.top_logprobs})

        super().__init__(request, sampling, service, runtime)
        self._tokenizer = tokenizer = runtime.prompts.need_tokenizer()
        tools, _ = request.chosen_tools()
        text = request.render(tokenizer, request.tools if tools else [])
        self._prompts = [runtime.prompts.read_rendered(text, room)]
        style = need_style(tokenizer) if tools else None
        tags = (tokenizer.added_tokens.get(tag) for tag in (style.tags if style else ()))
        shown = frozenset(token for token in tags if token is not None)
        self._ask(request.grammar(runtime, style), shown)

        names = {tool.function.name for tool in tools}
        self._choices = [
            _Choice(style.reader(names) if style else None, request.parallel_tool_calls)
            for _ in range(request.n)
        ]

    def _whole_choice(self, index: int, output: Output) -> Json:
        choice = self._choices[index]
        content, calls = choice.read(output)
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if calls:
            message |= {"content": content or None, "tool_calls": calls}
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(output),
            "finish_reason": choice.finish_reason(output),
        }

    def _chunk_choices(self, index: int, piece: Output) -> Iterator[Json]:
        choice, blank = self._choices[index], {"logprobs": None, "finish_reason": None}
        if not choice.begun:
            yield {"index": index, "delta": {"role": "assistant", "content": ""}, **blank}
        first = choice.calls
        content, calls = choice.read(piece)
        delta: Json = {"content": content} if content else {}
        if calls:
            delta["tool_calls"] = [{"index": n, **call} for n, call in enumerate(calls, first)]
        if delta or piece.logprobs:
            yield {"index": index, "delta": delta, **blank, "logprobs": self._logprobs(piece)}
        if reason := choice.finish_reason(piece):
            yield {"index": index, "delta": {}, **blank, "finish_reason": reason}

    def _logprobs(self, output: Output) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            data = list(self._tokenizer.token_bytes(token))
            return {"token": spell(self._tokenizer, token), "logprob": logprob, "bytes": data}

        if output.logprobs is None:
            return None
        content = [
            entry(token, own.logprob) | {"top_logprobs": [entry(*top) for top in own.top.items()]}
            for token, own in zip(output.token_ids, output.logprobs, strict=True)
        ]
        if (
            output.finish_reason == "stop"
            and output.token_ids[-1] in self._tokenizer.special_tokens
        ):
            content.pop()  # The end token is no part of the message.
        return {"content": content, "refusal": None}


class _Choice:
    def __init__(self, reader: CallReader | None, several: bool) -> None:
        self._reader, self._several, self.begun, self.calls = reader, several, False, 0

    def read(self, piece: Output) -> tuple[str, list[Json]]:
        self.begun = True
        if self._reader is None:
            return piece.text, []
        content, calls = self._reader.add(piece.text, last=piece.finish_reason is not None)
        calls = calls if self._several else calls[: 1 - self.calls]
        self.calls += len(calls)
        return content, [
            {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}
            for call in calls
        ]

    def finish_reason(self, piece: Output) -> str | None:
        return "tool_calls" if self.calls and piece.finish_reason == "stop" else piece.finish_reason
