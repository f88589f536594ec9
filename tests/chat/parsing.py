# ruff: noqa: RUF001
"""Each convention's markup, written from the makers' templates, and a way to run its parser."""

import copy
import json
import pickle
import random
from functools import cache, cached_property
from typing import NamedTuple

import pytest

from raysharded.chat.events import ToolCallArguments, ToolCallEnd, ToolCallStart, fold
from raysharded.chat.messages import Tool
from raysharded.chat.parsers import find_convention
from raysharded.tokenization.chat_template import Chat
from tests.chat.dialects import byte_tokenizer, piece_name, public_family, reader_of


class Dialect(NamedTuple):
    tokens: str
    call: str
    """In Jinja, of `c.name` and `c.arguments`."""
    between: str = ""
    section: tuple = ("", "")
    thought: tuple = ("<think>", "</think>")
    text: tuple = ("", "")
    parallel: bool = True


NAME, JSON = "{{ c.name }}", "{{ c.arguments | tojson }}"
RAW = "{{ v if v is string else v | tojson }}"
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}"
    "}{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_KIMI_TYPE = (
    "{{ 'string' if v is string else 'boolean' if v is boolean else 'null' if v is none "
    "else 'number' if v is number else 'object' if v is mapping else 'array' }}"
)
_THINK = "<think> </think> "
_DEEPSEEK = (
    "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> "
    "<｜tool▁sep｜>"
)
_MISTRAL = "[THINK] [/THINK] [TOOL_CALLS] [ARGS] [CALL_ID]"


def _each(parameter):
    return "{% for k, v in c.arguments.items() %}" + parameter + "{% endfor %}"


def _dsml(section):
    parameter = (
        '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
        f"{RAW}</｜DSML｜parameter>\n"
    )
    call = f'<｜DSML｜invoke name="{NAME}">\n{_each(parameter)}</｜DSML｜invoke>\n'
    around = (f"\n\n<｜DSML｜{section}>\n", f"</｜DSML｜{section}>")
    return Dialect(_THINK + "｜DSML｜", call, section=around)


DIALECTS = {
    "hermes": Dialect(
        _THINK + "<tool_call> </tool_call>",
        f'<tool_call>\n{{"name": "{NAME}", "arguments": {JSON}}}\n</tool_call>',
        "\n",
    ),
    "qwen_xml": Dialect(
        _THINK + "<tool_call> </tool_call>",
        f"<tool_call>\n<function={NAME}>\n"
        + _each("<parameter={{ k }}>\n" + RAW + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        "\n",
    ),
    "llama3": Dialect(
        _THINK + "<|python_tag|>",
        f'{{"name": "{NAME}", "parameters": {JSON}}}',
        "; ",
        parallel=False,
    ),
    "mistral": Dialect(
        _MISTRAL,
        f'{{"name": "{NAME}", "arguments": {JSON}, "id": "a1b2c3d4e"}}',
        ", ",
        ("[TOOL_CALLS][", "]"),
        ("[THINK]", "[/THINK]"),
    ),
    "mistral_args": Dialect(
        _MISTRAL,
        f"[TOOL_CALLS]{NAME}[CALL_ID]a1b2c3d4e[ARGS]{JSON}",
        thought=("[THINK]", "[/THINK]"),
    ),
    "glm": Dialect(
        _THINK + "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        f"<tool_call>{NAME}\n"
        + _each("<arg_key>{{ k }}</arg_key>\n<arg_value>" + RAW + "</arg_value>\n")
        + "</tool_call>",
        "\n",
    ),
    "gemma4": Dialect(
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        f"{_GEMMA_VALUE}<|tool_call>call:{NAME}{{{{ value(c.arguments) }}}}<tool_call|>",
        thought=("<|channel>thought\n", "<channel|>"),
    ),
    "harmony": Dialect(
        "<|start|> <|channel|> <|message|> <|end|> <|constrain|> <|call|>",
        f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{JSON}",
        "<|call|><|start|>assistant",
        thought=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        text=("<|channel|>final<|message|>", ""),
        parallel=False,
    ),
    "deepseek_v3": Dialect(
        _THINK + _DEEPSEEK,
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n{JSON}\n```<｜tool▁call▁end｜>",
        "\n",
        ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    ),
    "deepseek_v31": Dialect(
        _THINK + _DEEPSEEK,
        f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>",
        section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    ),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "kimi_k2": Dialect(
        _THINK + "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
        f"<|tool_call_begin|>functions.{NAME}:0<|tool_call_argument_begin|>{JSON}<|tool_call_end|>",
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    ),
    "kimi_k3": Dialect(
        "<|open|> <|close|> <|sep|>",
        f'<|open|>call tool="{NAME}" index="1"<|sep|>'
        + _each(
            f'<|open|>argument key="{{{{ k }}}}" type="{_KIMI_TYPE}"<|sep|>'
            f"{RAW}<|close|>argument<|sep|>"
        )
        + "<|close|>call<|sep|>",
        section=(
            "<|open|>response<|sep|><|close|>response<|sep|><|open|>tools<|sep|>",
            "<|close|>tools<|sep|><|close|>message<|sep|>",
        ),
        thought=("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        text=("<|open|>response<|sep|>", "<|close|>response<|sep|><|close|>message<|sep|>"),
    ),
    "minimax": Dialect(
        _THINK + "<minimax:tool_call> </minimax:tool_call>",
        f'<invoke name="{NAME}">\n'
        + _each('<parameter name="{{ k }}">' + RAW + "</parameter>\n")
        + "</invoke>\n",
        section=("<minimax:tool_call>\n", "</minimax:tool_call>"),
    ),
}

PUBLIC_FAMILIES = ("qwen3-xml", "qwen3-hermes", "gpt-oss", "deepseek", "gemma4", "glm", "kimi")
_PUBLIC_MODELS = {
    "Qwen3-Coder": "qwen_xml",
    "Qwen3.": "qwen_xml",
    "Qwen3-": "hermes",
    "gpt-oss": "harmony",
    "V3.1": "deepseek_v31",
    "V3.2": "deepseek_v32",
    "V4": "deepseek_v4",
    "gemma": "gemma4",
    "GLM": "glm",
    "K2": "kimi_k2",
    "K3": "kimi_k3",
}


class Model:
    """A dialect, with a tokenizer that has `tokens` as added tokens."""

    def __init__(self, name, tokens):
        self.name, self.dialect = name, DIALECTS[name]
        self._tokens = tokens

    @cached_property
    def tokenizer(self):
        special = [token for token in self._tokens if token.startswith(("<|", "["))]
        return byte_tokenizer([token for token in self._tokens if token not in special], special)

    @cached_property
    def reader(self):
        dialect = self.dialect
        template = (
            f"{{# {''.join(dialect.thought)} #}}{{% for m in messages %}}"
            "{% for call in m.tool_calls %}"
            f"{{% set c = call.function %}}{{{{ {dialect.section[0]!r} if loop.first else '' }}}}"
            f"{dialect.call}{{{{ {dialect.section[1]!r} if loop.last else {dialect.between!r} }}}}"
            "{% endfor %}{% endfor %}"
        )
        return reader_of(self.tokenizer, template)

    @cached_property
    def convention(self):
        return pickle.loads(pickle.dumps(find_convention(self.reader)))

    def calls(self, *calls):
        """As the model writes them. Each is a name and its arguments."""
        listed = [{"function": {"name": name, "arguments": values}} for name, values in calls]
        chat = Chat([{"role": "assistant", "tool_calls": listed}], None, False)
        return self.tokenizer.unescape(self.reader.render_chat(chat).text)

    def thought(self, text):
        return text.join(self.dialect.thought)

    def says(self, text):
        return text.join(self.dialect.text)

    def encode(self, text):
        return self.tokenizer.encode(text, False) if isinstance(text, str) else text

    def parser(self, tools=(), prompt=":", continues=False):
        tokenizer = self.tokenizer
        prompt = self.encode(prompt)
        return self.convention.parser(tokenizer, tokenizer.decode, prompt, tools, continues)

    def parse(self, output, tools=(), prompt=":", truncated=False, continues=False):
        """The reasoning, the text and the calls."""
        parser = self.parser(tools, prompt, continues)
        events = [event for token in self.encode(output) for event in parser.feed(token)]
        return checked(events + parser.finish(truncated))


@cache
def model_of(name, has_tokens=True):
    return Model(name, DIALECTS[name].tokens.split() * has_tokens)


every_model = pytest.mark.parametrize(
    "model",
    [
        pytest.param(model_of(name, has_tokens), id=f"{name}-{'tokens' if has_tokens else 'text'}")
        for name in DIALECTS
        for has_tokens in (True, False)
    ],
)


def checked(events):
    """Calls do not interleave with anything, and only complete ones are JSON."""
    arguments = None
    for event in events:
        assert (arguments is not None) == isinstance(event, ToolCallArguments | ToolCallEnd)
        getattr(event, "text", "").encode()
        if isinstance(event, ToolCallStart):
            arguments = ""
        elif isinstance(event, ToolCallArguments):
            arguments += event.text
        elif isinstance(event, ToolCallEnd):
            try:
                is_object = isinstance(json.loads(arguments), dict)
            except ValueError:
                is_object = False
            assert is_object == event.complete, arguments
            arguments = None
    assert arguments is None
    answer = fold(events)
    calls = [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]
    return answer.reasoning, answer.text, calls


def exactly(value):
    """Unlike in Python, 1, 1.0 and true differ."""
    return json.dumps(value, sort_keys=True)


def in_pieces(model, text, seed):
    """Another model, and the text in its tokens, which join random runs of bytes."""
    rng, runs = random.Random(seed), []
    for token in model.encode(text):
        if token < 256 and runs and isinstance(runs[-1], bytes) and rng.random() < 0.8:
            runs[-1] += bytes([token])
        else:
            runs.append(bytes([token]) if token < 256 else model.tokenizer.piece(token))
    words = [run for run in runs if isinstance(run, bytes)]
    other = copy.copy(model)
    other.convention = model.convention
    added = model.tokenizer.added_tokens
    special = [text for text in added if added[text] in model.tokenizer.special_tokens]
    tokenizer = byte_tokenizer([text for text in added if text not in special], special, words)
    other.tokenizer = tokenizer
    names = (piece_name(run) if isinstance(run, bytes) else run for run in runs)
    return other, list(map(tokenizer.token_id, names))


def public_model(family, case):
    name = next(name for part, name in _PUBLIC_MODELS.items() if part in case["model"])
    return _public_model(name, tuple(public_family(family)["markers"]))


@cache
def _public_model(name, markers):
    return Model(name, markers)


def public_tools(case):
    functions = (tool["function"] for tool in case["tools"])
    return [Tool(each["name"], parameters=each.get("parameters", {})) for each in functions]
