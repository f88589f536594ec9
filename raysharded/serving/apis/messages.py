"""Answers and errors of Anthropic's `/v1/messages`."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator

from raysharded.chat.events import (
    Event,
    Finish,
    Reasoning,
    Text,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
    fold,
)
from raysharded.chat.messages import Json
from raysharded.serving.api_errors import ApiError
from raysharded.serving.apis.exchange import EventExchange
from raysharded.serving.parsing import messages
from raysharded.serving.parsing.hidden_reasoning import hide_reasoning
from raysharded.serving.parsing.messages import ParsedMessage
from raysharded.serving.request_context import RequestContext

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    fields: Json = {"type": kind, "message": str(error)}
    if error.param == "thread":
        # The official client's tool runner then sends the whole conversation instead.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}


class Messages(EventExchange[ParsedMessage]):
    parse = messages.parse

    def __init__(self, parsed: ParsedMessage, request_context: RequestContext) -> None:
        super().__init__(parsed, request_context)
        self._started = self._broken_call = False
        self._index = -1
        self._open: str | None = None
        """The type of the stream's open block."""
        self._hidden: list[str] = []
        """The open block's reasoning, if the client is not shown it."""

    def _whole(self, events: list[Event]) -> Json:
        answer, content = fold(events), list[Json]()
        if answer.reasoning:
            shown = answer.reasoning if self._parsed.shows_thinking else ""
            content.append(_thinking(shown, hide_reasoning("" if shown else answer.reasoning)))
        if answer.text:
            content.append(_text(answer.text))
        content += [_tool_use(c.id, c.name, json.loads(c.arguments)) for c in answer.tool_calls]
        assert answer.finish
        content = [] if self._parsed.only_caches else content
        return self._message(content) | self._stop(answer.finish)

    def _stream(self, event: Event) -> Iterator[Json]:
        yield from self._start()
        match event:
            case Finish():
                yield from self._close()
                yield {"type": "message_delta", "delta": self._stop(event), "usage": self._usage()}
                yield {"type": "message_stop"}
            # A broken call stays the last block: clients run a call once another block follows it.
            case _ if self._broken_call or self._parsed.only_caches:
                yield {"type": "ping"}
            case Reasoning(text):
                yield from self._enter(_thinking("", ""))
                if not self._parsed.shows_thinking:
                    self._hidden.append(text)
                    text = ""
                yield self._delta("thinking_delta", thinking=text)
            case Text(text):
                yield from self._enter(_text(""))
                yield self._delta("text_delta", text=text)
            case ToolCallStart(name, call_id):
                yield from self._enter(_tool_use(call_id, name, {}))
            case ToolCallArguments(text):
                yield self._delta("input_json_delta", partial_json=text)
            case ToolCallEnd(complete=True):
                yield from self._close()
            case ToolCallEnd():
                self._broken_call = True

    def _keep_alive(self) -> Iterator[Json]:
        yield from self._start()
        yield {"type": "ping"}

    def _failure(self, error: ApiError) -> Iterator[Json]:
        yield error_body(error)

    def _start(self) -> Iterator[Json]:
        """As late as possible, since only the first token tells how much was cached."""
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": self._message([])}

    def _enter(self, block: Json) -> Iterator[Json]:
        if self._open != block["type"]:
            yield from self._close()
            self._index, self._open = self._index + 1, block["type"]
            yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Json:
        delta = {"type": kind, **fields}
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature=hide_reasoning("".join(self._hidden)))
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open, self._hidden = None, []

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self._parsed.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self, finish: Finish) -> Json:
        if finish.reason == "length" or self._parsed.only_caches:
            spent = self.usage().completion_tokens == self._parsed.sampling.max_tokens
            reason = "max_tokens" if spent else "model_context_window_exceeded"
        elif self._broken_call:
            reason = "schema_enforcement_failed"
        elif finish.reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if finish.stop else "end_turn"
        stop = finish.stop if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        usage = self.usage()
        if self._parsed.only_caches:
            usage = usage._replace(completion_tokens=0, reasoning_tokens=0)
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _thinking(text: str, signature: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": signature}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _tool_use(call_id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
