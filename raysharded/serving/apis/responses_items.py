"""The items in the output of `/v1/responses`, and the events that stream each."""

from __future__ import annotations

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Literal

from raysharded.chat.messages import Json
from raysharded.serving.parsing.hidden_reasoning import hide_reasoning
from raysharded.serving.parsing.responses_tools import Callee, unwrap_input

Status = Literal["in_progress", "completed", "incomplete"]


class Item(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, items: list[Item]) -> None:
        """It joins `items` when it is announced."""
        self._items, self._id, self._index = items, new_id(self.id_prefix), len(items)
        self._pieces: list[str] = []
        self.output: Json | None = None
        """Once it is done, unless it is a broken call."""

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @abstractmethod
    def add(self, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def close(self, status: Status) -> Iterator[Json]: ...

    def _added(self, fields: Json) -> Json:
        self._items.append(self)
        return self._item_event("added", "in_progress", fields)

    def _done(self, status: Status, fields: Json, kept: bool = True) -> Json:
        event = self._item_event("done", status, fields)
        self.output = event["item"] if kept else None
        return event

    def _item_event(self, name: str, status: Status, fields: Json) -> Json:
        item = {"id": self._id, "status": status, **fields}
        return {"type": f"response.output_item.{name}", "output_index": self._index, "item": item}

    def _event(self, name: str, /, **fields: object) -> Json:
        place = {"item_id": self._id, "output_index": self._index}
        return {"type": f"response.{name}", **place, **fields}


class ProseItem(Item):
    """An item whose text is its only part."""

    part_event: ClassVar[str] = "content_part"
    text_event: ClassVar[str]
    text_fields: ClassVar[Json] = {"content_index": 0}
    part_fields: ClassVar[Json] = {"content_index": 0}
    blank_part: ClassVar[Json]

    def __init__(self, items: list[Item], encoded: bool) -> None:
        super().__init__(items)
        self._encoded = encoded

    @abstractmethod
    def _fields(self, parts: list[Json]) -> Json: ...

    def add(self, text: str) -> Iterator[Json]:
        if not self._pieces:
            yield self._added(self._fields([]))
            yield self._event(f"{self.part_event}.added", part=self.blank_part, **self.part_fields)
        self._pieces.append(text)
        yield self._event(f"{self.text_event}.delta", delta=text, **self.text_fields)

    def close(self, status: Status) -> Iterator[Json]:
        part = self.blank_part | {"text": self.text}
        yield self._event(f"{self.text_event}.done", text=part["text"], **self.text_fields)
        yield self._event(f"{self.part_event}.done", part=part, **self.part_fields)
        yield self._done(status, self._fields([part]))


class MessageItem(ProseItem):
    id_prefix, text_event = "msg", "output_text"
    text_fields: ClassVar[Json] = {"content_index": 0, "logprobs": []}
    blank_part: ClassVar[Json] = {
        "type": "output_text",
        "text": "",
        "annotations": [],
        "logprobs": [],
    }

    def _fields(self, parts: list[Json]) -> Json:
        return {"type": "message", "role": "assistant", "content": parts}


class ReasoningItem(ProseItem):
    id_prefix, text_event = "rs", "reasoning_text"
    parts_field: ClassVar[str] = "content"
    blank_part: ClassVar[Json] = {"type": "reasoning_text", "text": ""}

    def _fields(self, parts: list[Json]) -> Json:
        fields: Json = {"type": "reasoning", "summary": [], self.parts_field: parts}
        if self._encoded:
            fields["encrypted_content"] = hide_reasoning(self.text)
        return fields


class SummaryItem(ReasoningItem):
    """A client that asks for a summary shows nothing else, so it gets the reasoning as one."""

    part_event, text_event = "reasoning_summary_part", "reasoning_summary_text"
    parts_field = "summary"
    text_fields: ClassVar[Json] = {"summary_index": 0}
    part_fields: ClassVar[Json] = {"summary_index": 0}
    blank_part: ClassVar[Json] = {"type": "summary_text", "text": ""}


class _Call(Item):
    """Codex runs every call that is done, whatever its status. So a call is held back until it is
    complete, unless a part of it could not be run."""

    def __init__(self, items: list[Item], callee: Callee, call_id: str) -> None:
        super().__init__(items)
        namespace = {"namespace": callee.namespace} if callee.namespace else {}
        self._call = {"type": callee.call_type, "call_id": call_id}
        self._named = self._call | {"name": callee.name} | namespace

    def add(self, text: str) -> Iterator[Json]:
        self._pieces.append(text)
        return iter(())

    def _arguments(self) -> Json:
        return dict(json.loads(self.text))


class _FunctionCall(_Call):
    """It is announced with its first arguments, since clients read none at all as `{}`."""

    id_prefix = "fc"

    def add(self, text: str) -> Iterator[Json]:
        if not self._pieces:
            yield self._added(self._named | {"arguments": ""})
        self._pieces.append(text)
        yield self._event("function_call_arguments.delta", delta=text)

    def close(self, status: Status) -> Iterator[Json]:
        arguments, complete = self.text, status == "completed"
        if complete:
            name = self._named["name"]
            yield self._event("function_call_arguments.done", name=name, arguments=arguments)
        if arguments:
            yield self._done(status, self._named | {"arguments": arguments}, kept=complete)


class _CustomCall(_Call):
    id_prefix = "ctc"

    def close(self, status: Status) -> Iterator[Json]:
        if status == "completed" and (text := unwrap_input(self._arguments())) is not None:
            yield self._added(self._named | {"input": ""})
            yield self._event("custom_tool_call_input.delta", delta=text)
            yield self._event("custom_tool_call_input.done", input=text)
            yield self._done(status, self._named | {"input": text})


class _SearchCall(_Call):
    id_prefix = "tsc"

    def close(self, status: Status) -> Iterator[Json]:
        if status == "completed":
            fields = self._call | {"execution": "client"}
            yield self._added(fields | {"arguments": {}})
            yield self._done(status, fields | {"arguments": self._arguments()})


CALL_ITEMS: dict[str, type[_Call]] = {
    "function_call": _FunctionCall,
    "custom_tool_call": _CustomCall,
    "tool_search_call": _SearchCall,
}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
