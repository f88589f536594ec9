# ruff: noqa: RUF001
"""Chooses a model's convention by having its chat template write a call."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import lru_cache

from raysharded.chat.parsers import conventions as known
from raysharded.chat.parsers.conventions import Tagged
from raysharded.chat.parsers.harmony import CHANNEL, MESSAGE, Harmony
from raysharded.chat.parsers.interface import Convention
from raysharded.chat.samples import render_calls
from raysharded.tokenization.prompts import PromptReader

_VALUE = "sample0value"

# How each template writes the call, without blanks. Several share the tags and not the rest.
_SIGNATURES: tuple[tuple[str, Tagged | Harmony], ...] = (
    ('<tool_call>{"name":"probe","arguments":', known.HERMES),
    ("<tool_call><function=probe><parameter=", known.QWEN_XML),
    ("<tool_call>probe<arg_key>", known.GLM),
    ("<|tool_call>call:probe{", known.GEMMA4),
    ("to=functions.probe<|", Harmony()),
    ('[TOOL_CALLS][{"name":"probe"', known.MISTRAL),
    ("[TOOL_CALLS]probe[", known.MISTRAL_ARGS),
    ("function<｜tool▁sep｜>probe```json", known.DEEPSEEK_V3),
    ("<｜tool▁call▁begin｜>probe<｜tool▁sep｜>", known.DEEPSEEK_V31),
    ('<｜DSML｜function_calls><｜DSML｜invokename="probe"', known.DEEPSEEK_V32),
    ('<｜DSML｜tool_calls><｜DSML｜invokename="probe"', known.DEEPSEEK_V4),
    ("<|tool_call_argument_begin|>{", known.KIMI_K2),
    ('<|open|>calltool="probe"', known.KIMI_K3),
    ('<minimax:tool_call><invokename="probe"', known.MINIMAX),
    ('{"name":"probe","parameters":{"key"', known.LLAMA3),
)

# Not the types under which many unrelated fine-tunes go, such as `llama`.
_BY_MODEL_TYPE: dict[str, Tagged | Harmony] = {
    model_type: convention
    for model_types, convention in (
        ("qwen3 qwen3_moe qwen3_next", known.HERMES),
        ("qwen3_5 qwen3_5_moe qwen4 qwen4_moe qwen4_exp", known.QWEN_XML),
        ("glm4_moe glm4_moe_lite glm_moe_dsa glm5_next", known.GLM),
        ("gemma4", known.GEMMA4),
        ("gpt_oss", Harmony()),
        ("mistral3 ministral3", known.MISTRAL_ARGS),
        ("deepseek_v3", known.DEEPSEEK_V31),
        ("deepseek_v32", known.DEEPSEEK_V32),
        ("deepseek_v4", known.DEEPSEEK_V4),
        ("kimi_k2 kimi_k25", known.KIMI_K2),
        ("kimi_k3", known.KIMI_K3),
        ("minimax_m2", known.MINIMAX),
    )
    for model_type in model_types.split()
}

_REASONING = (known.THINK, known.MISTRAL_THINK, known.GEMMA_THOUGHT)


@lru_cache(maxsize=64)
def find_convention(reader: PromptReader) -> Convention:
    source = "\n".join(reader.format.chat_templates.values())
    added = reader.tokenizer.added_tokens if reader.tokenizer else {}
    found = _for_calls(reader)
    if found is None and CHANNEL in source and MESSAGE in source:
        return Harmony(has_tools=False)
    if found is None and known.KIMI_K3_THINK.start in source:
        return replace(known.PLAIN, syntax=replace(known.KIMI_K3.syntax, calls=()))
    found = found or known.PLAIN
    if isinstance(found, Harmony) or found.syntax.reasoning:
        return found
    # Some templates only open the reasoning, and some only remove it from earlier turns.
    signs = [tags for tags in _REASONING if tags.start in source or tags.end in source]
    signs += [tags for tags in _REASONING if tags.end in added]
    return replace(found, syntax=replace(found.syntax, reasoning=next(iter(signs), None)))


def _for_calls(reader: PromptReader) -> Tagged | Harmony | None:
    """None if the template would drop the calls in a conversation, or nothing reads them."""
    mapping = {"key": _VALUE}
    texts = (render_calls(reader, arguments) for arguments in (mapping, json.dumps(mapping)))
    written = ["".join(text.split()) for text in texts if _VALUE in text]
    for signature, convention in _SIGNATURES:
        if any(signature in text for text in written):
            return convention
    return _BY_MODEL_TYPE.get(reader.model_type.removesuffix("_text")) if written else None
