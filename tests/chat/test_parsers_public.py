"""Against cases and templates that others wrote."""

import pytest

from raysharded.chat.parsers import find_convention
from tests.chat.dialects import (
    byte_tokenizer,
    public_cases,
    public_family,
    public_template,
    reader_of,
)
from tests.chat.parsing import (
    PUBLIC_FAMILIES,
    exactly,
    in_pieces,
    model_of,
    public_model,
    public_tools,
)


@pytest.mark.parametrize("family", PUBLIC_FAMILIES)
def test_the_public_cases_parse_however_they_are_cut(family):
    markers = public_family(family)["markers"]
    for seed, case in enumerate(public_cases(family)):
        model, output = public_model(family, case), case["raw_output"]
        settings = (public_tools(case), case["prompt_tail"], "truncated" in case["tags"])
        parsed = reasoning, text, calls = model.parse(output, *settings)
        if expected := case.get("expected"):
            wanted = [(call["name"], call["arguments"]) for call in expected["tool_calls"]]
            assert exactly(calls) == exactly(wanted), case["id"]
            assert reasoning == (expected["reasoning_content"] or ""), case["id"]
            assert text.strip() == (expected["content"] or "").strip(), case["id"]
        else:
            assert not calls, case["id"]
            if "content_passthrough" not in case["expected_error"]["accept"]:
                assert not any(marker in reasoning + text for marker in markers), case["id"]

        for each in (model, model_of(model.name), model_of(model.name, has_tokens=False)):
            other, tokens = in_pieces(each, output, seed)
            assert other.parse(tokens, *settings) == parsed, case["id"]


@pytest.mark.parametrize(
    ("template", "family", "name"),
    [
        ("qwen3", "qwen3-hermes", "hermes"),
        ("qwen3.5", "qwen3-xml", "qwen_xml"),
        ("qwen3.8", "qwen3-xml", "qwen_xml"),
        ("qwen3-coder", "qwen3-xml", "qwen_xml"),
        ("gemma-4", "gemma4", "gemma4"),
        ("gpt-oss", "gpt-oss", "harmony"),
        ("glm-4.5", "glm", "glm"),
        ("glm-4.7", "glm", "glm"),
        ("deepseek-v3.1", "deepseek", "deepseek_v31"),
    ],
)
def test_the_makers_templates_are_recognized(template, family, name):
    tokenizer = byte_tokenizer(public_family(family)["markers"])
    found = find_convention(reader_of(tokenizer, public_template(template), "llama"))
    assert found.name == name and found == model_of(name).convention
