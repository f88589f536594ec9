"""Answers of `/v1/chat/completions`."""

from __future__ import annotations

from collections.abc import Iterator

from raysharded.chat.events import (
    Event,
    Finish,
    Reasoning,
    Text,
    ToolCallArguments,
    ToolCallStart,
    coalesce,
    fold,
)
from raysharded.chat.messages import Json, ToolCall
from raysharded.chat.openai_format import assistant_message, call_fields, reasoning_fields
from raysharded.chat.output import events_of
from raysharded.engine.output import Output
from raysharded.serving.apis.choices import ChoicesExchange, spell
from raysharded.serving.parsing import chat
from raysharded.serving.parsing.choices import ParsedChoices
from raysharded.serving.request_context import RequestContext


class Chat(ChoicesExchange[ParsedChoices]):
    parse = chat.parse
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, parsed: ParsedChoices, request_context: RequestContext) -> None:
        super().__init__(parsed, request_context)
        self._tokenizer = self._prompts.need_tokenizer()
        self._calls: dict[int, int] = {}
        """For each choice whose stream has begun: how many calls it has started."""

    def _whole_choice(self, index: int, output: Output) -> Json:
        answer = fold(events_of(output))
        message = assistant_message(answer.text, answer.reasoning, answer.tool_calls)
        return {
            "index": index,
            "message": message | {"refusal": None},
            "logprobs": self._logprobs(output),
            "finish_reason": answer.finish and answer.finish.reason,
        }

    def _chunk_choices(self, index: int, piece: Output) -> Iterator[Json]:
        blank = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
        if index not in self._calls:
            self._calls[index] = 0
            yield blank | {"delta": {"role": "assistant", "content": ""}}
        events, logprobs = list(coalesce(events_of(piece))), self._logprobs(piece)
        for event in events:
            if delta := self._delta(index, event):
                yield blank | {"delta": delta, "logprobs": logprobs}
                logprobs = None
        if logprobs:
            yield blank | {"logprobs": logprobs}
        if events and isinstance(last := events[-1], Finish):
            yield blank | {"finish_reason": last.reason}

    def _delta(self, index: int, event: Event) -> Json | None:
        match event:
            case Reasoning(text):
                return reasoning_fields(text)
            case Text(text):
                return {"content": text}
            case ToolCallStart(name, call_id):
                self._calls[index] += 1
                call = call_fields(ToolCall(call_id, name, ""))
            case ToolCallArguments(text):
                call = {"function": {"arguments": text}}
            case _:
                return None
        return {"tool_calls": [{"index": self._calls[index] - 1, **call}]}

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
