"""Answers of `/v1/chat/completions`."""

from __future__ import annotations

import uuid
from collections.abc import Iterator

from raysharded.engine.request import Output
from raysharded.serving.apis.exchange import Exchange, spell
from raysharded.serving.parsing import chat
from raysharded.serving.parsing.bodies import Json
from raysharded.serving.parsing.tool_styles import CallReader
from raysharded.serving.request_context import RequestContext


class Chat(Exchange[chat.ParsedChat]):
    parse = chat.parse
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, parsed: chat.ParsedChat, request_context: RequestContext) -> None:
        super().__init__(parsed, request_context)
        self._tokenizer, style = self._runtime.prompts.need_tokenizer(), parsed.style
        self._choices = [
            _Choice(style.reader(parsed.tools) if style else None, parsed.parallel_tool_calls)
            for _ in range(parsed.n)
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
