"""Requests to `/v1/chat/completions`."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from raysharded.config import MAX_LOGPROBS, setting_error
from raysharded.engine.grammar import Compiler, check_size, json_rule
from raysharded.serving.parsing.bodies import Models, parse_fields
from raysharded.serving.parsing.conversation import Conversation, Function, Tool, need_style
from raysharded.serving.parsing.generation import (
    Constraint,
    GeneratingRequest,
    JsonAnswer,
    Parsed,
    take_sampling,
)
from raysharded.serving.parsing.tool_styles import ToolStyle
from raysharded.tokenization.tokenizer import Tokenizer


class ChatRequest(GeneratingRequest, Conversation):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True

    def chosen_tools(self) -> tuple[list[Tool], bool]:
        """The tools that the model may call, and whether it must call one."""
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

    def constraint(self, style: ToolStyle | None, tokenizer: Tokenizer) -> Constraint | None:
        (tools, required), answer = self.chosen_tools(), self.response_format.rule
        if style is None:
            return JsonAnswer(answer) if answer else None
        if not (answer or required or any(tool.function.strict for tool in tools)):
            return None
        arguments = {tool.function.name: _argument_rules(tool.function) for tool in tools}
        check_size(len(answer or "") + sum(len(rules[0]) for rules in arguments.values()))
        return _CallsOrAnswer(
            style,
            arguments,
            required,
            several=self.parallel_tool_calls and isinstance(self.tool_choice, str),
            answer=answer,
            special_tokens=tokenizer.special_tokens,
        )


@dataclass(frozen=True)
class _CallsOrAnswer:
    style: ToolStyle
    arguments: dict[str, list[str]]
    """For each tool, candidate grammar rules. The first that compiles is used."""
    required: bool
    several: bool
    answer: str | None
    special_tokens: frozenset[int]

    def grammar(self, compiler: Compiler) -> str:
        rules, named = compiler.choose(list(self.arguments.values())), compiler.named_tokens
        return self.style.grammar(
            dict(zip(self.arguments, rules, strict=True)),
            self.required,
            several=self.several,
            answer=self.answer,
            named=named,
            asides=set(named.values()) - self.special_tokens,
        )


def _argument_rules(function: Function) -> list[str]:
    """Models invent arguments if they can, so the first rule allows unlisted ones only where the
    schema says so."""
    schema = {"type": "object"} | function.parameters
    plain = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    candidates = [{"additionalProperties": False} | schema] * plain + [schema]
    candidates += [] if function.strict else [{"type": "object"}]
    return [json_rule(candidate, function.strict) for candidate in candidates]


@dataclass(frozen=True, kw_only=True)
class ParsedChat(Parsed):
    style: ToolStyle | None
    tools: frozenset[str]
    """The names of the tools that the model may call."""
    parallel_tool_calls: bool


def parse(models: Models, body: bytes) -> ParsedChat:
    fields = parse_fields(body)
    wants_logprobs = fields.pop("logprobs", None)  # Here a switch, and not a count.
    sampling = take_sampling(fields, None)
    request = ChatRequest(**fields, logprobs=wants_logprobs)
    if request.top_logprobs and not request.logprobs:
        raise setting_error("top_logprobs", "top_logprobs needs logprobs to be true.")
    if request.logprobs:
        sampling = sampling.model_copy(update={"logprobs": request.top_logprobs})

    (adapter, reader), (tools, _) = models.find(request.model), request.chosen_tools()
    tokenizer = reader.need_tokenizer()
    prompt = reader.read_rendered(request.render(reader, request.tools if tools else []))
    style = need_style(reader) if tools else None
    tags = (tokenizer.added_tokens.get(tag) for tag in (style.tags if style else ()))
    return ParsedChat(
        adapter=adapter,
        prompts=[array("i", prompt)],
        sampling=sampling,
        n=request.n,
        stream=request.stream,
        stream_options=request.stream_options,
        constraint=request.constraint(style, tokenizer),
        shown=frozenset(token for token in tags if token is not None),
        continues_text=request.continue_final_message,
        style=style,
        tools=frozenset(tool.function.name for tool in tools),
        parallel_tool_calls=request.parallel_tool_calls,
    )
