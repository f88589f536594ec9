"""What a row asks, and when an answer matches the row's own."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from raysharded.chat.events import Answer, fold
from raysharded.chat.output import events_of
from raysharded.chat.parsers import find_convention
from raysharded.chat.prompt import AnswerFormat
from raysharded.engine.output import Output
from raysharded.tokenization.prompts import PromptReader
from raysharded.training.chat_requests import read_tools
from raysharded.training.examples import Example


@dataclass(frozen=True)
class Reply:
    """Two match if they are equal."""

    text: str
    """Without the whitespace around it."""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    reasoning: str = field(default="", compare=False)
    finished: bool = True
    """False if it reached the length limit, so that the rest of it is unknown."""

    @classmethod
    def of(cls, answer: Answer, finished: bool = True) -> Self:
        calls = [{"name": c.name, "arguments": json.loads(c.arguments)} for c in answer.tool_calls]
        return cls(answer.text.strip(), calls, answer.reasoning.strip(), finished)


@dataclass(frozen=True)
class Question:
    prompt: np.ndarray
    answer_format: AnswerFormat | None = None
    """With it, reasoning and tool calls are parsed out of the answer."""
    expected: Reply | None = None
    expected_tokens: int = 0

    def read(self, output: Output) -> Reply:
        answer = fold(events_of(output)) if self.answer_format else Answer(text=output.text)
        return Reply.of(answer, finished=output.finish_reason == "stop")


def last_turn(
    reader: PromptReader, example: Example, answer_format: AnswerFormat | None
) -> Question | None:
    """The example's last run of counted tokens is the answer, and all before it is the prompt.

    So the prompt is training's, and the row's answer is parsed just as the model's will be.
    """
    start = int(np.flatnonzero(~example.counted)[-1]) + 1
    prompt, tokens = example.tokens[:start], example.tokens[start:].tolist()
    tokenizer = reader.need_tokenizer()
    said = tokens[:-1] if tokens[-1] in reader.end_tokens else tokens
    if answer_format:
        convention, tools = answer_format.convention, answer_format.tools
        parser = convention.parser(tokenizer, tokenizer.decode, prompt.tolist(), tools)
        events = [event for token in said for event in parser.feed(token)]
        expected = Reply.of(fold([*events, *parser.finish(truncated=False)]))
    else:
        expected = Reply.of(Answer(text=tokenizer.decode(said)))
    if not (expected.text or expected.tool_calls):
        return None
    return Question(prompt, answer_format, expected, len(tokens))


def chat_answer_format(reader: PromptReader, tools: Sequence[Any] | None) -> AnswerFormat:
    """`tools` are as a dataset has them: OpenAI's, or only their functions."""
    return AnswerFormat(find_convention(reader), read_tools(tools), True, None)
