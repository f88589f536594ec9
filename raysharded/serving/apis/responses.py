"""Answers of `/v1/responses`. A whole answer is the response in its stream's last event."""

from __future__ import annotations

import time
from collections.abc import Iterator

from raysharded.chat.events import (
    Event,
    Finish,
    Reasoning,
    Text,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)
from raysharded.chat.messages import Json
from raysharded.serving.api_errors import ApiError
from raysharded.serving.apis.exchange import EventExchange
from raysharded.serving.apis.responses_items import (
    CALL_ITEMS,
    Item,
    MessageItem,
    ProseItem,
    ReasoningItem,
    Status,
    SummaryItem,
    new_id,
)
from raysharded.serving.parsing import responses
from raysharded.serving.parsing.responses import ParsedResponses
from raysharded.serving.request_context import RequestContext


class Responses(EventExchange[ParsedResponses]):
    parse = responses.parse

    def __init__(self, parsed: ParsedResponses, request_context: RequestContext) -> None:
        super().__init__(parsed, request_context)
        self._id, self._created = new_id("resp"), int(time.time())
        self._items: list[Item] = []
        self._open: Item | None = None
        self._sequence_number = 0

    def _whole(self, events: list[Event]) -> Json:
        *_, last = (body for event in events for body in self._translate(event))
        return dict(last["response"])

    def _stream(self, event: Event) -> Iterator[Json]:
        return self._numbered(list(self._translate(event)))

    def _keep_alive(self) -> Iterator[Json]:
        """An event, since Codex does not count comments as signs of life."""
        return self._numbered([self._snapshot("in_progress")] if self._sequence_number else [])

    def _failure(self, error: ApiError) -> Iterator[Json]:
        # Codex tries again after any code but the second.
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        return self._numbered(
            [self._snapshot("failed", error={"code": code, "message": str(error)})]
        )

    def _numbered(self, bodies: list[Json]) -> Iterator[Json]:
        if not self._sequence_number:
            opening = self._snapshot("in_progress", output=[])
            bodies = [opening | {"type": "response.created"}, opening, *bodies]
        for body in bodies:
            yield body | {"sequence_number": self._sequence_number}
            self._sequence_number += 1

    def _translate(self, event: Event) -> Iterator[Json]:
        parsed = self._parsed
        match event:
            case Text(text):
                yield from self._write(MessageItem, text)
            case Reasoning(text):
                yield from self._write(
                    SummaryItem if parsed.reasoning_as_summary else ReasoningItem, text
                )
            case ToolCallStart(name, call_id):
                yield from self._close("completed")
                callee = parsed.callees[name]
                self._open = CALL_ITEMS[callee.call_type](self._items, callee, call_id)
            case ToolCallArguments(text) if self._open:
                yield from self._open.add(text)
            case ToolCallEnd(complete) if call := self._open:
                yield from self._close("completed" if complete else "incomplete")
                if complete and not call.output:  # A custom tool was given no text.
                    yield from self._write(MessageItem, call.text)
            case Finish("length"):
                yield from self._close("incomplete")
                details = {"reason": "max_output_tokens"}
                yield self._snapshot("incomplete", incomplete_details=details, usage=self._usage())
            case Finish():
                yield from self._close("completed")
                yield self._snapshot(
                    "completed", completed_at=int(time.time()), usage=self._usage()
                )

    def _write(self, kind: type[ProseItem], text: str) -> Iterator[Json]:
        item = self._open
        if not isinstance(item, kind):
            yield from self._close("completed")
            item = self._open = kind(self._items, self._parsed.encoded_reasoning)
        yield from item.add(text)

    def _close(self, status: Status) -> Iterator[Json]:
        item, self._open = self._open, None
        if item:
            yield from item.close(status)

    def _snapshot(self, status: str, **fields: object) -> Json:
        response = self._parsed.echo | {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._parsed.model,
            "status": status,
            "output": [item.output for item in self._items if item.output],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
        }
        return {"type": f"response.{status}", "response": response | fields}

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
