# ruff: noqa: RUF001
"""The markup of each family of models, but for Harmony's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from raysharded.chat.messages import Tool
from raysharded.chat.parsers.interface import AnswerRules
from raysharded.chat.parsers.schemas import TYPES
from raysharded.chat.parsers.syntax import (
    JsonArguments,
    NamedCalls,
    ObjectCalls,
    Parameters,
    Syntax,
    Tags,
)
from raysharded.chat.parsers.turn_grammars import TaggedConstraint
from raysharded.chat.parsers.turns import TaggedParser, phase_after
from raysharded.engine.text import Decode
from raysharded.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class Tagged:
    """A convention in which reasoning comes first, between two tags."""

    name: str
    syntax: Syntax
    id_format: str = ""

    @property
    def has_tools(self) -> bool:
        return bool(self.syntax.calls)

    def parser(
        self,
        tokenizer: Tokenizer,
        decode: Decode,
        prompt: Sequence[int],
        tools: Sequence[Tool],
        continues: bool = False,
    ) -> TaggedParser:
        syntax = self.syntax if tools else replace(self.syntax, calls=())
        return TaggedParser(syntax, tokenizer, decode, prompt, tools, continues)

    def constraint(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        rules: AnswerRules,
        continues: bool = False,
    ) -> TaggedConstraint:
        phase = phase_after(prompt, tokenizer, self.syntax, continues)
        return TaggedConstraint(self.syntax, tokenizer, phase, rules)

    def call_id(self, name: str, number: int) -> str | None:
        return self.id_format.format(name=name, number=number) or None


THINK = Tags("<think>", "</think>")
MISTRAL_THINK = Tags("[THINK]", "[/THINK]")
GEMMA_THOUGHT = Tags("<|channel>thought", "<channel|>")
KIMI_K3_THINK = Tags("<|open|>think<|sep|>", "<|close|>think<|sep|>")

_JSON = JsonArguments()

PLAIN = Tagged("plain", Syntax())

HERMES = Tagged("hermes", Syntax((ObjectCalls("<tool_call>", "</tool_call>"),)))

_LLAMA = ObjectCalls("", "", arguments_key="parameters")
LLAMA3 = Tagged("llama3", Syntax((_LLAMA, replace(_LLAMA, start="<|python_tag|>"))))

_QWEN = NamedCalls(
    start="<tool_call>\n<function=",
    after_name=">",
    arguments=Parameters("<parameter=", ">", "</parameter>", own_lines=True),
    end="</function>\n</tool_call>",
)
# Qwen3-Coder often leaves out the first tag.
QWEN_XML = Tagged("qwen_xml", Syntax((_QWEN, replace(_QWEN, start="<function="))))

_MISTRAL_LIST = ObjectCalls("[TOOL_CALLS]\n[", "]", is_list=True, has_ids=True)
_MISTRAL_ARGS = NamedCalls(
    start="[TOOL_CALLS]",
    after_name="[ARGS]",
    arguments=_JSON,
    end="",
    before_id="[CALL_ID]",
    id_pattern="[a-zA-Z0-9]{9}",
)
MISTRAL = Tagged("mistral", Syntax((_MISTRAL_LIST, _MISTRAL_ARGS)), id_format="c{number:08}")
MISTRAL_ARGS = replace(MISTRAL, name="mistral_args", syntax=Syntax((_MISTRAL_ARGS, _MISTRAL_LIST)))

_GLM = NamedCalls(
    start="<tool_call>",
    after_name="",
    arguments=Parameters("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
    end="</tool_call>",
)
GLM = Tagged("glm", Syntax((_GLM,)))

_GEMMA = NamedCalls(
    start="<|tool_call>\ncall:",
    after_name="",
    arguments=JsonArguments(quote='<|"|>'),
    end="<tool_call|>",
)
GEMMA4 = Tagged("gemma4", Syntax((_GEMMA,), GEMMA_THOUGHT))

_DEEPSEEK_V31 = NamedCalls(
    section=Tags("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    start="<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    arguments=_JSON,
    end="<｜tool▁call▁end｜>",
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    start="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_name="\n```json\n",
    end="```\n<｜tool▁call▁end｜>",
)
_DEEPSEEK_V32 = NamedCalls(
    section=Tags("<｜DSML｜function_calls>", "</｜DSML｜function_calls>"),
    start='<｜DSML｜invoke name="',
    after_name='">',
    arguments=Parameters(
        start='<｜DSML｜parameter name="',
        after_key='">',
        end="</｜DSML｜parameter>",
        before_type='" string="',
        type_names=dict.fromkeys((*TYPES, "integer"), "false") | {"string": "true"},
    ),
    end="</｜DSML｜invoke>",
    without_arguments='"/>',
)
_DEEPSEEK_V4 = replace(_DEEPSEEK_V32, section=Tags("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"))
DEEPSEEK_V3 = Tagged("deepseek_v3", Syntax((_DEEPSEEK_V3,)))
DEEPSEEK_V31 = Tagged("deepseek_v31", Syntax((_DEEPSEEK_V31,)))
DEEPSEEK_V32 = Tagged("deepseek_v32", Syntax((_DEEPSEEK_V32,)))
DEEPSEEK_V4 = Tagged("deepseek_v4", Syntax((_DEEPSEEK_V4,)))

_KIMI_K2 = NamedCalls(
    section=Tags("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    start="<|tool_call_begin|>",
    namespace="functions.",
    before_id=":",
    after_name="\n<|tool_call_argument_begin|>",
    arguments=_JSON,
    end="<|tool_call_end|>",
)
KIMI_K2 = Tagged("kimi_k2", Syntax((_KIMI_K2,)), id_format="functions.{name}:{number}")

_KIMI_K3 = NamedCalls(
    section=Tags("<|open|>tools<|sep|>", "<|close|>tools<|sep|>"),
    start='<|open|>call tool="',
    before_id='" index="',
    after_name='"<|sep|>',
    arguments=Parameters(
        start='<|open|>argument key="',
        after_key='"<|sep|>',
        end="<|close|>argument<|sep|>",
        before_type='" type="',
        type_names={kind: kind for kind in TYPES} | {"integer": "number"},
    ),
    end="<|close|>call<|sep|>",
)
KIMI_K3 = Tagged(
    "kimi_k3",
    Syntax(
        (_KIMI_K3,),
        KIMI_K3_THINK,
        answer=Tags("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
        turn_end="<|close|>message<|sep|>",
    ),
)

_MINIMAX = NamedCalls(
    section=Tags("<minimax:tool_call>", "</minimax:tool_call>"),
    start='<invoke name="',
    after_name='">',
    arguments=Parameters('<parameter name="', '">', "</parameter>"),
    end="</invoke>",
)
MINIMAX = Tagged("minimax", Syntax((_MINIMAX,)))
