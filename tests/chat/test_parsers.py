# ruff: noqa: RUF001
import random

import pytest
from transformers import AutoTokenizer

from raysharded.chat.events import Reasoning, Text, ToolCallArguments
from raysharded.chat.messages import Tool
from raysharded.chat.parsers import find_convention, scanner
from raysharded.tokenization.tokenizer import Tokenizer
from tests import support
from tests.chat.dialects import byte_tokenizer, reader_of
from tests.chat.parsing import DIALECTS, Model, checked, every_model, exactly, in_pieces, model_of

VALUES = {
    "text": ' a "b" \\n <i>\n\t北京 🌸\n',
    "digits": "007",
    "count": -3,
    "ratio": 1.5e-07,
    "on": True,
    "note": None,
    "deep": {"list": [1, "two", {"x": []}], "empty": {}},
}
SCHEMA = {
    "$defs": {"id": {"type": "string"}},
    "properties": {
        "text": {"type": "string"},
        "digits": {"$ref": "#/$defs/id"},
        "count": {"type": "integer"},
        "ratio": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "on": {"type": "boolean"},
        "note": {"type": ["string", "null"]},
        "deep": {"type": "object"},
    },
}
TOOLS = [Tool("f", parameters=SCHEMA), Tool("ns.get-time")]
CALLS = [("f", VALUES), ("ns.get-time", {})]


@every_model
def test_a_turn_parses_however_it_is_cut(model):
    assert model.convention.name == model.name and model.convention.has_tools
    for output, expected in (
        (model.thought("\nHm, é.\n") + model.calls(*CALLS), ("Hm, é.", "", CALLS)),
        (model.thought("So.") + model.says("It is <b>.\n"), ("So.", "It is <b>.\n", [])),
        (model.says(" Hi "), ("", " Hi ", [])),
    ):
        other, tokens = in_pieces(model, output, 0)
        assert exactly(model.parse(output, TOOLS)) == exactly(expected)
        assert exactly(other.parse(tokens, TOOLS)) == exactly(expected)


@every_model
def test_a_call_that_is_cut_off_is_never_returned_changed(model):
    call = ("f", {"text": "ab", "count": 12})
    tokens = model.encode(model.calls(call, call))
    counts = []
    for length in range(len(tokens), -1, -1 - len(tokens) // 150)[::-1]:
        _, text, calls = model.parse(tokens[:length], TOOLS, truncated=True)
        assert calls == [call] * len(calls)
        assert not (calls and "ab" in text)
        counts.append(len(calls))
    assert counts == sorted(counts) and counts[-1] >= 1 and counts[len(counts) // 3] == 0


@every_model
def test_a_call_to_an_unlisted_tool_is_text(model):
    _, text, calls = model.parse(model.calls(("g", {"a": "lost?"}), CALLS[1]), TOOLS)
    assert "lost?" in text and calls == [CALLS[1]]


@every_model
def test_a_call_inside_the_reasoning_is_not_made(model):
    mused = f"Maybe {model.calls(CALLS[1])} or so."
    assert model.parse(model.thought(mused) + model.says("No."), TOOLS) == (mused, "No.", [])


@every_model
def test_no_output_makes_a_parser_fail(model):
    rng = random.Random(0)
    whole = model.encode(model.thought("a") + model.calls(*CALLS))
    for _ in range(25):
        tokens = list(whole)
        for _ in range(rng.randint(1, 4)):
            at, source = rng.randrange(len(tokens)), rng.randrange(len(whole))
            noise = [whole[source : source + 20], [rng.randrange(model.tokenizer.size)], []]
            tokens[at : at + rng.randint(0, 8)] = rng.choice(noise)
        _, _, calls = model.parse(tokens, TOOLS, truncated=rng.random() < 0.3)
        assert {name for name, _ in calls} <= {"f", "ns.get-time"}


@every_model
def test_long_values_stream_and_are_scanned_once(model, monkeypatch):
    add, waiting = scanner.Scanner.add, []

    def measured(self, text):
        add(self, text)
        waiting.append(len(self._text))

    monkeypatch.setattr(scanner.Scanner, "add", measured)
    long = "word </b> " * 30
    parser, sent = model.parser(TOOLS), []
    call = ("f", {"text": long, "note": long, "deep": {"a": [long]}})
    for token in model.encode(model.calls(call)):
        sent += [event.text for event in parser.feed(token) if isinstance(event, ToolCallArguments)]
    assert "".join(sent).count(long) == 3
    assert max(map(len, sent)) < 20 and max(waiting) < 40


@every_model
def test_closing_the_reasoning_waits_for_a_whole_character(model):
    parser = model.parser(TOOLS)
    assert parser.may_reason and not parser.reasoning and parser.close_reasoning() == []
    *tokens, last = model.encode(model.dialect.thought[0] + "Hm, é")
    events = [event for token in tokens for event in parser.feed(token)]
    assert parser.reasoning and parser.close_reasoning() == []
    events += parser.feed(last)
    events += [event for token in parser.close_reasoning() for event in parser.feed(token)]
    assert not parser.reasoning
    events += [event for token in model.encode(model.says("Yes")) for event in parser.feed(token)]
    assert not parser.may_reason
    assert checked(events + parser.finish(False)) == ("Hm, é", "Yes", [])


@every_model
def test_the_prompt_may_have_opened_the_reasoning(model):
    start, end = model.dialect.thought
    output = f" on{end}{model.says('Yes')}"
    assert model.parse(output, prompt=f"assistant\n{start}") == ("on", "Yes", [])
    prompt = f"{model.thought('Old.')}<eos>assistant\n{start}Go"
    if model.name == "harmony":
        prompt = prompt.replace("<eos>", "<|start|>")
    assert model.parse(output, prompt=prompt, continues=True) == (" on", "Yes", [])
    prompt += end + model.dialect.text[0] + "It"
    assert model.parse(" is", prompt=prompt, continues=True) == ("", " is", [])


def hermes(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def qwen(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def deepseek(arguments):
    fenced = f"```json\n{arguments}\n```"
    return f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n{fenced}<｜tool▁call▁end｜>"


def minimax(body):
    return f'<minimax:tool_call>\n<invoke name="f">\n{body}\n</invoke>\n</minimax:tool_call>'


# Written by a model, from the formats in the makers' chat templates.
CASES = [
    ("hermes", " a <tool < b \n", None, []),
    ("hermes", f"Look.\n{hermes('{}')}\n{hermes('{}')}\n", "Look.", [{}, {}]),
    ("hermes", f"{hermes('{}')}\nDone. ", "Done. ", [{}]),
    ("hermes", f"One. {hermes('{}')}\n{hermes('null')}Two.", "One. Two.", [{}, {}]),
    ("hermes", hermes('{"a": "</tool_call>"}'), "", [{"a": "</tool_call>"}]),
    ("hermes", hermes('{"a": "raw\nbreak \\u00e9"}'), "", [{"a": "raw\nbreak é"}]),
    ("hermes", hermes('"{\\"a\\": 1}"').removesuffix("</tool_call>"), "", [{"a": 1}]),
    ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", [{"a": 1}]),
    ("hermes", '<tool_call>{"name": "f"}\n{"name": "f"}</tool_call>', "", [{}, {}]),
    ("hermes", f"Cut. {hermes('{}')[:30]}", None, []),
    ("hermes", f"a {hermes('{}', name='g')} b", None, []),
    ("hermes", hermes("[1]") + hermes('{"a": NaN}') + hermes('{"a": 01}'), None, []),
    ("hermes", hermes('{"a": "\\d"}') + hermes('{"a": "\\u12"}') + hermes('{"a": 1,}'), None, []),
    ("hermes", hermes('{"a": ' + "[" * 200 + "]" * 200 + "}"), None, []),
    ("hermes", f"Use <tool_call>. {hermes('{}')}", "Use <tool_call>.", [{}]),
    ("hermes", "Say <think>this</think>.", None, []),
    ("llama3", ' {"name": "f", "parameters": {"a": 1}}; {"name": "f"}\n', "", [{"a": 1}, {}]),
    ("llama3", '<|python_tag|>{"name": "f", "parameters": {"a": "}"}}', "", [{"a": "}"}]),
    ("llama3", 'Now. <|python_tag|>{"type": "function", "name": "f"}', "Now.", [{}]),
    ("llama3", '{"type": "function", "function": "f", "parameters": {"a": 1}}', "", [{"a": 1}]),
    ("llama3", '<|python_tag|>brave_search.call(query="a")', None, []),
    ("llama3", '{"name": "f"} is how.', None, []),
    ("llama3", '{"name": "Ada", "age": 36}', None, []),
    ("llama3", '{"name": "f", "age": 36}', None, []),
    ("llama3", '{"name": ["f"]}', None, []),
    ("llama3", "{}", None, []),
    ("llama3", ' So: {"name": "f", "parameters": {}}', None, []),
    ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": "]"}}]', "", [{"a": "]"}]),
    (
        "mistral",
        'Sure.[TOOL_CALLS][{"arguments": {}, "name": "f"},{"name": "f"}]',
        "Sure.",
        [{}] * 2,
    ),
    ("mistral", '[TOOL_CALLS]f[ARGS]{"a": 1}', "", [{"a": 1}]),
    ("mistral", "[TOOL_CALLS][1] and [2]", None, []),
    ("mistral_args", '[TOOL_CALLS]f[ARGS]{"a": "[ARGS]"}', "", [{"a": "[ARGS]"}]),
    ("mistral_args", "Hm.[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]f[CALL_ID]x[ARGS]{}", "Hm.", [{}, {}]),
    ("mistral_args", '[TOOL_CALLS][{"name": "f", "arguments": {}}]', "", [{}]),
    ("mistral_args", '[TOOL_CALLS]f[ARGS]{"a": ', None, []),
    (
        "deepseek_v3",
        "Wait.<｜tool▁calls▁begin｜>" + deepseek('{"a": "```"}') + f"\n{deepseek('{}')}"
        "<｜tool▁calls▁end｜>",
        "Wait.",
        [{"a": "```"}, {}],
    ),
    ("deepseek_v3", f"<｜tool▁calls▁begin｜>{deepseek('{a}')}<｜tool▁calls▁end｜>", None, []),
    (
        "deepseek_v4",
        '<｜DSML｜tool_calls><｜DSML｜invoke name="f"/></｜DSML｜tool_calls>',
        "",
        [{}],
    ),
    (
        "minimax",
        "Fine.\n"
        + minimax('<parameter name="count">2</parameter>\n<parameter name="x">[1]</parameter>'),
        "Fine.",
        [{"count": 2, "x": [1]}],
    ),
    (
        "minimax",
        minimax('<parameter name="text">\n2</parameter>.\n</parameter>'),
        "",
        [{"text": "\n2</parameter>.\n"}],
    ),
    ("minimax", minimax('<parameter name="text">never closed'), None, []),
    ("minimax", "<minimax:tool_call>Nothing.</minimax:tool_call>", None, []),
    ("minimax", "<minimax:tool_call> begins calls. " + "And so on. " * 60, None, []),
    (
        "qwen_xml",
        qwen("<parameter=text>a</parameter><parameter=on>True</parameter>"),
        "",
        [{"text": "a", "on": True}],
    ),
    (
        "qwen_xml",
        qwen("<parameter=text>\na\n<parameter=count>\n2\n"),
        "",
        [{"text": "a", "count": 2}],
    ),
    (
        "qwen_xml",
        qwen("<parameter=text>\na</parameter>\n</parameter>\n"),
        "",
        [{"text": "a</parameter>"}],
    ),
    (
        "qwen_xml",
        qwen("<parameter=text>\na\n<parameter=b>\n</parameter>\n"),
        "",
        [{"text": "a\n<parameter=b>"}],
    ),
    ("qwen_xml", "So.\n<function=f>\n</function>\n</tool_call>", "So.", [{}]),
    ("qwen_xml", qwen("<parameter=deep>\n{oops}\n</parameter>\n"), None, []),
    ("glm", "Use <tool_call> so: <tool_call>f</tool_call>", "Use <tool_call> so:", [{}]),
    (
        "gemma4",
        '<|tool_call>call:f{<|"|>a:b<|"|>: "c", d e:[ 1 ]}<tool_call|>',
        "",
        [{"a:b": "c", "d e": [1]}],
    ),
    ("gemma4", "<|tool_call>call:f{a:b}<tool_call|>", None, []),
    ("harmony", " to=functions.f<|channel|>analysis json<|message|>{}<|end|>", "", [{}]),
    ("harmony", "<|channel|>commentary to=functions.f<|message|>{a}", "to=functions.f {a}", []),
    ("harmony", "<|channel|>analysis to=python<|message|>print(1)", "", []),
    (
        "harmony",
        "<|channel|>commentary<|message|>A<|end|><|start|>assistant<|channel|>final B",
        "A\nB",
        [],
    ),
    ("harmony", "No header. " * 60, None, []),
]


@pytest.mark.parametrize("name", sorted({case[0] for case in CASES}))
def test_what_models_write_beside_the_exact_format(name):
    """Where the text is None, all of the output is."""
    for _, output, text, arguments in (case for case in CASES if case[0] == name):
        expected = ("", output if text is None else text, [("f", each) for each in arguments])
        for model in (model_of(name), model_of(name, has_tokens=False)):
            other, tokens = in_pieces(model, output, 1)
            assert model.parse(output, TOOLS) == expected
            assert other.parse(tokens, TOOLS) == expected


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "null"}, "None", None),
        ({"type": ["string", "null"]}, "None", "None"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "array"]}, "[1, 2]", [1, 2]),
        ({"type": ["string", "array"]}, "[link](a)", "[link](a)"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "true"}, "true", "true"),
        ({"oneOf": [{"type": "string"}, {"type": "integer", "minimum": 5}]}, "4", "4"),
        ({"allOf": [{"type": ["string", "number"]}, {"type": "string"}]}, "4", "4"),
        ({"$ref": "#/properties/b"}, "4", "4"),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, '"a"', '"a"'),
        ({"$ref": "#/properties/a"}, "4", 4),
        ({"$ref": "#/nowhere"}, "4", 4),
        ({"type": "float"}, "4.5", 4.5),
        ({"type": 3, "enum": 4}, "4", 4),
        ({"type": ["string", "integer"], "minimum": "a"}, "4", "4"),
    ],
)
def test_an_untyped_value_takes_its_type_from_the_schema(schema, written, value):
    model, tool = (
        model_of("glm"),
        Tool("f", "", {"properties": {"a": schema, "b": {"type": "string"}}}),
    )
    _, _, calls = model.parse(model.calls(("f", {"a": written})), [tool])
    assert exactly(calls) == exactly([("f", {"a": value})])


def test_a_marker_that_is_a_token_is_not_matched_in_ordinary_text():
    model = model_of("glm")
    output = "<think>a</think><tool_call>f</tool_call>"
    assert model.parse(list(output.encode()), TOOLS) == ("", output, [])
    before, after = model.calls(("f", {"text": "@"})).split("@")
    value = "</arg_value></tool_call>"
    tokens = [*model.encode(before), *value.encode(), *model.encode(after)]
    assert model.parse(tokens, TOOLS) == ("", "", [("f", {"text": value})])


@pytest.mark.parametrize("name", ["qwen_xml", "glm", "minimax", "deepseek_v32"])
def test_an_abandoned_call_does_not_take_the_next_one_s_arguments(name):
    model, second = model_of(name), ("f", {"text": "two"})
    form = model.convention.syntax.calls[0]
    first, end, _ = model.calls(("f", {"digits": "one"})).partition(form.arguments.end)
    _, text, calls = model.parse(f"{first}{end}\noops{model.calls(second)}", TOOLS)
    assert calls == [second] and "one" in text


@every_model
def test_a_number_that_no_client_can_read_is_not_returned(model):
    written = model.calls(("f", {"ratio": 4321})).replace("4321", "1e999")
    assert model.parse(written, TOOLS)[2] in ([], [("f", {"ratio": "1e999"})])


def test_without_tools_a_call_is_text():
    assert model_of("hermes").parse(hermes("{}")) == ("", hermes("{}"), [])


def test_calls_count_if_they_end_a_turn_whose_reasoning_was_never_closed():
    model, output = model_of("hermes"), f"<think>So.\n{hermes('{}')}\n"
    assert model.parse(output, TOOLS) == ("So.", "", [("f", {})])
    assert model.parse(output, TOOLS, truncated=True)[2] == []
    assert model.parse(output + "Or not.", TOOLS)[2] == []
    assert model.parse(output + "</think>", TOOLS)[2] == []
    unfinished = '<tool_call>{"name": "f", "arguments": {"a": "'
    assert model.parse(f"<think>{unfinished}</think>No.", TOOLS) == (unfinished, "No.", [])


def test_reasoning_that_mentions_a_call_goes_on_streaming():
    model = model_of("hermes")
    parser = model.parser(TOOLS)
    events = [
        event for token in model.encode("<think><tool_call> is") for event in parser.feed(token)
    ]
    assert events == [Reasoning("<tool_call> i"), Reasoning("s")]


@pytest.mark.parametrize("continues", [False, True])
def test_a_users_tag_does_not_open_the_reasoning(continues):
    model, prompt = model_of("hermes", has_tokens=False), "User: what is <think> for?\nAssistant:"
    assert model.parse(" It", prompt=prompt, continues=continues) == ("", " It", [])


def test_a_prompt_that_closed_the_reasoning_leaves_none():
    model, prompt = model_of("glm"), "\n<think></think>"
    assert not model.parser(prompt=prompt).may_reason
    assert model.parse("\nHi", prompt=prompt) == ("", "Hi", [])


def test_harmony_that_reasons_again_is_made_to_answer():
    model = model_of("harmony")
    parser, closings = model.parser(TOOLS), []
    for _ in range(2):
        for token in model.encode("<|channel|>analysis<|message|>Hm"):
            parser.feed(token)
        closings.append(parser.close_reasoning())
        for token in closings[-1]:
            parser.feed(token)
    assert closings[1] == closings[0] + model.encode("<|channel|>final<|message|>")


def test_a_plain_model_s_text_is_sent_at_once_and_unchanged():
    tokenizer = byte_tokenizer()
    convention = find_convention(reader_of(tokenizer, "Hi"))
    assert (convention.name, convention.has_tools) == ("plain", False)
    parser, text = convention.parser(tokenizer, tokenizer.decode, [1], ()), " \n<think>a</think> \n"
    assert not parser.may_reason
    assert [parser.feed(token) for token in text.encode()] == [[Text(letter)] for letter in text]


def test_a_tokenizer_that_puts_a_space_first(tmp_path):
    support.save_tokenizer(tmp_path)
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer, {})
    model = Model("hermes", ())
    model.tokenizer, model.convention = tokenizer, model_of("hermes").convention
    the = [support.VOCABULARY["▁the"]]
    assert model.parse(the)[1] == "the" and model.parse(the, continues=True)[1] == " the"
    closing = model.parser(prompt="<think>").close_reasoning()
    assert tokenizer.decode([*the, *closing]) == "the</think>"


CALLING = "{% for m in messages %}{% for c in m.tool_calls %}CALL{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "added", "model_type", "name", "thought"),
    [
        ("{{ messages[0].content }}", [], "qwen3", "plain", None),
        ("{{ raise_exception('No.') }}", [], "gpt_oss", "plain", None),
        (None, [], "gemma4", "plain", None),
        ("{{ tools | tojson }}<tool_call>", ["<think>", "</think>"], "qwen3", "plain", "hermes"),
        ("<think>\n", [], "llama", "plain", "hermes"),
        ("{{ ''.split('</think>') }}", [], "llama", "plain", "hermes"),
        ("a", ["[THINK]", "[/THINK]"], "mistral", "plain", "mistral"),
        ("<|channel>thought", [], "", "plain", "gemma4"),
        ("<|open|>think<|sep|>", [], "", "plain", "kimi_k3"),
        ("<|channel|>final<|message|>", [], "", "harmony", "harmony"),
        (CALLING.replace("CALL", "<tool_call>{{ c }}"), [], "llama", "plain", None),
        (CALLING.replace("CALL", "{{ c }}"), [], "qwen3_5_text", "qwen_xml", None),
        (
            CALLING.replace(
                "CALL", "<｜tool▁call▁begin｜>probe{{ '<｜tool▁sep｜>' + c.function.arguments }}"
            ),
            [],
            "qwen3",
            "deepseek_v31",
            None,
        ),
    ],
    ids=range(13),
)
def test_how_a_convention_is_chosen(template, added, model_type, name, thought):
    model = Model(thought or "hermes", ())
    model.tokenizer = byte_tokenizer(added)
    model.convention = find_convention(reader_of(model.tokenizer, template, model_type))
    assert model.convention.name == name
    assert model.convention.has_tools == (name not in ("plain", "harmony"))
    output = model.thought("a") + model.says("b")
    assert model.parse(output) == (("a", "b", []) if thought else ("", output, []))


def test_the_ids_that_templates_need():
    ids = {name: model_of(name).convention.call_id("f", 12) for name in DIALECTS}
    assert ids.pop("kimi_k2") == "functions.f:12"
    assert ids.pop("mistral") == ids.pop("mistral_args") == "c00000012"
    assert set(ids.values()) == {None}
