import json
import random
from itertools import pairwise

import pytest
from transformers import AutoTokenizer

from tests import support
from tests.serving import servers

jsonschema = pytest.importorskip("jsonschema")

from raysharded.serving.parsing.tool_styles import HERMES, LLAMA  # noqa: E402

TEMPLATE = (
    "<s>{% for t in tools or [] %}({{ t.function.name }}){% endfor %}"
    "{% for m in messages %}[{{ m.role }} {{ m.content }}"
    "{% for c in m.tool_calls %}CALL{% endfor %}]{% endfor %}:"
)
JSON = '{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}}'
TAGGED = f"<tool_call>\n{JSON.replace('KEY', 'arguments')}\n</tool_call>"
STYLES = {"tags as text": TAGGED, "special tags": TAGGED, "bare": JSON.replace("KEY", "parameters")}

PARAMETERS = {
    "weather": {
        "type": "object",
        "$defs": {"city": {"enum": ["北京", "Oslo"]}},
        "properties": {"city": {"$ref": "#/$defs/city"}},
        "required": ["city"],
    },
    "time": {"type": "object", "properties": {}},
}
TOOLS = [
    {"type": "function", "function": {"name": n, "parameters": p}} for n, p in PARAMETERS.items()
]
ASK = {"model": "tiny", "messages": [{"role": "user", "content": "a"}], "tools": TOOLS}


def save_model(folder, call, special_tags=False):
    support.save_llama(folder, vocab_size=len(support.VOCABULARY) + 3, num_hidden_layers=2)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if special_tags:
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
        tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template = TEMPLATE.replace("CALL", call)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=STYLES)
def server(request, tmp_path_factory):
    style = request.param
    folder = save_model(tmp_path_factory.mktemp("tools"), STYLES[style], style == "special tags")
    with servers.in_process(folder, stages=1) as client:
        client.style = style
        yield client


def written(server, name, arguments):
    call = STYLES[server.style].replace("{{ c.function.name }}", name)
    return call.replace("{{ c.function.arguments | tojson }}", arguments)


def tokens_of(server, text):
    tags = (
        {"<tool_call>": "\0", "</tool_call>": "\1", "<think>": "\2"}
        if server.style == "special tags"
        else {}
    )
    for tag, mark in tags.items():
        text = text.replace(tag, mark)
    tagged = {3 + n: len(support.VOCABULARY) + n for n in range(3)}
    return [*(tagged.get(token, token) for token in support.byte_tokens(text)), 2]


def calls_of(choice):
    calls = choice.message.tool_calls or ()
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def test_a_call_goes_out_and_its_result_comes_back(server, script):
    text = written(server, "weather", '{"city": "北京"}') + "\n" + written(server, "time", "{}")
    script(*tokens_of(server, text))
    [whole] = server.openai.chat.completions.create(**ASK).choices
    script(*tokens_of(server, text))
    strict = [{**tool, "function": tool["function"] | {"strict": False}} for tool in TOOLS]
    with server.openai.chat.completions.stream(**ASK | {"tools": strict}) as stream:
        [streamed] = stream.get_final_completion().choices
    for choice in (whole, streamed):
        assert calls_of(choice) == [("weather", {"city": "北京"}), ("time", {})]
        assert choice.finish_reason == "tool_calls" and not choice.message.content
        assert len({call.id for call in choice.message.tool_calls}) == 2

    result = {"role": "tool", "tool_call_id": streamed.message.tool_calls[0].id, "content": "dry"}
    messages = [*ASK["messages"], streamed.message.model_dump(), result]
    tokens = server.call("/tokenize", {"messages": messages, "tools": TOOLS}).json["tokens"]
    prompt = server.call("/detokenize", {"tokens": tokens}).json["prompt"]
    expected = f"<s>(weather)(time)[user a][assistant {text}][tool dry]:"
    assert "".join(prompt.split()) == "".join(expected.split())


def test_without_parallel_calls_only_the_first_counts(server, script):
    script(*tokens_of(server, written(server, "time", "null") * 2))
    [choice] = server.openai.chat.completions.create(**ASK, parallel_tool_calls=False).choices
    assert calls_of(choice) == [("time", {})]


@pytest.mark.parametrize(
    ("parameters", "strict", "status"),
    [
        ({"properties": {"a": {"type": "float"}}}, False, 200),
        ({"properties": {"a": {"type": "float"}}}, True, 400),
        ({"properties": {}, "required": ["a"]}, True, 200),
        ({"properties": {}, "allOf": [{"properties": {"a": {}}, "required": ["a"]}]}, True, 200),
    ],
)
def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced(server, parameters, strict, status):
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": parameters, "strict": strict},
    }
    body = ASK | {"tools": [tool], "tool_choice": "required", "max_tokens": 1}
    assert server.call("/v1/chat/completions", body).status == status


def test_with_none_the_model_sees_no_tools(server):
    plain, unused = (
        server.openai.chat.completions.create(**ASK | changes, max_tokens=5, seed=0)
        for changes in ({"tools": []}, {"tool_choice": "none"})
    )
    assert (unused.choices, unused.usage.prompt_tokens) == (
        plain.choices,
        plain.usage.prompt_tokens,
    )


@pytest.mark.parametrize("named", [False, True])
def test_a_random_model_is_made_to_call(server, named):
    choice = {"type": "function", "function": {"name": "weather"}} if named else "required"
    answer = server.openai.chat.completions.create(
        **ASK, tool_choice=choice, parallel_tool_calls=named, n=12, seed=0
    )
    assert {choice.finish_reason for choice in answer.choices} == {"tool_calls"}
    calls = [call for choice in answer.choices for call in calls_of(choice)]
    assert len(calls) == 12
    assert {name for name, _ in calls} == ({"weather"} if named else set(PARAMETERS))
    for name, arguments in calls:
        jsonschema.validate(arguments, PARAMETERS[name])


@pytest.mark.parametrize(
    ("lead", "arguments", "allowed"),
    [("", '{"city": "Oslo"}', True), ("", '{"city": "Rome"}', False), ("Fine.\n", None, True)],
)
def test_strict_tools_allow_prose_and_right_calls_only(server, script, lead, arguments, allowed):
    """A scripted token that the grammar forbids fails the request."""
    strict = [{**tool, "function": tool["function"] | {"strict": True}} for tool in TOOLS]
    lead = lead or ("" if server.style == "bare" else "<think>Let me see.\n")
    script(*tokens_of(server, lead + (written(server, "weather", arguments) if arguments else "")))
    response = server.call("/v1/chat/completions", ASK | {"tools": strict})
    assert (response.status == 200) == allowed
    if allowed:
        [choice] = response.json["choices"]
        assert (choice["message"]["content"] or "").strip() == lead.strip()
        assert choice["finish_reason"] == ("tool_calls" if arguments else "stop")


def test_with_a_response_format_the_answer_is_a_call_or_follows_it(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [[1]]}}}
    first = support.byte_tokens("[{<")
    even = {str(token): 20 for token in (*first, len(support.VOCABULARY))}
    settings = {"temperature": 50, "logit_bias": even, "parallel_tool_calls": False}
    answer = server.openai.chat.completions.create(
        **ASK, response_format=wanted, n=12, seed=0, **settings
    )
    kinds = {bool(calls_of(c)) or str(json.loads(c.message.content)) for c in answer.choices}
    assert kinds == {True, "[1]"}


def test_tags_around_something_else_are_not_taken_for_a_style(tmp_path):
    folder = save_model(tmp_path, "<tool_call><function={{ c.function.name }}></tool_call>")
    with servers.in_process(folder, stages=1) as server:
        assert "has no tool calls" in server.call("/v1/chat/completions", ASK).text


def tagged(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("style", "text", "content", "arguments"),
    [
        (HERMES, " a <tool < b \n", None, []),
        (HERMES, f"Look.\n{tagged('{}')}\n{tagged('{}')}\n", "Look.", [{}, {}]),
        (HERMES, f"{tagged('{}')}\nDone. ", "Done. ", [{}]),
        (HERMES, tagged('{"a": "</tool_call>"}'), "", [{"a": "</tool_call>"}]),
        (HERMES, tagged('"{\\"a\\": 1}"').removesuffix("</tool_call>"), "", [{"a": 1}]),
        (HERMES, f"Cut. {tagged('{}')[:30]}", None, []),
        (HERMES, f"a {tagged('{}', name='g')} b", None, []),
        (HERMES, tagged("[1]") + tagged('{"a": NaN}'), None, []),
        (LLAMA, ' {"name": "f", "parameters": {"a": 1}}; {"name": "f"}\n', "", [{"a": 1}, {}]),
        (
            HERMES,
            f"Use <tool_call>. {tagged('{}', 'g')} {tagged('{}')}",
            f"Use <tool_call>. {tagged('{}', 'g')}",
            [{}],
        ),
        (LLAMA, '{"name": "f"} is how.', None, []),
        (LLAMA, '{"name": "Ada", "age": 36}', None, []),
        (LLAMA, '{"name": ["f"]}', None, []),
        (LLAMA, ' So: {"name": "f", "parameters": {}}', None, []),
    ],
    ids=range(14),
)
def test_a_reading_does_not_depend_on_the_pieces(style, text, content, arguments):
    """Where `content` is None, all of the text is."""
    rng = random.Random(0)
    for count in (0, len(text), *range(1, 12)):
        cuts = [0, *sorted(rng.sample(range(len(text)), count)), len(text)]
        reader = style.reader({"f"})
        read = [reader.add(text[a:b], last=b == len(text)) for a, b in pairwise(cuts)]
        assert "".join(piece for piece, _ in read) == (text if content is None else content)
        assert [json.loads(call.arguments) for _, calls in read for call in calls] == arguments
