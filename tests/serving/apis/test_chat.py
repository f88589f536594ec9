import json

import pytest

from tests import support
from tests.serving.servers import openai

jsonschema = pytest.importorskip("jsonschema")

PATH = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "the a"}]
SCHEMA = {
    "type": "object",
    "$defs": {"size": {"type": "integer", "minimum": -5, "maximum": 120}},
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "kind": {"enum": ["猫", "🙂", None]},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 2},
    },
    "required": ["name", "kind", "sizes"],
    "additionalProperties": False,
}


def chat(server, **body):
    response = server.call(PATH, {"messages": HELLO} | body)
    assert response.status == 200, response.text
    return openai.types.chat.ChatCompletion.model_validate(response.json, strict=True)


def as_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}


def test_a_chat_is_its_template_completed(server, oracle):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": "the"},
        {
            "role": "assistant",
            "content": "c",
            "refusal": None,
            "annotations": [],
            "tool_calls": None,
        },
        {"role": "user", "content": parts, "name": "someone"},
    ]
    tokenizer = server.runtime.tokenizer
    prompt = tokenizer.encode("<s>[the][c][a\nb]:", add_special_tokens=False)
    tokens = support.oracle_greedy(oracle, prompt, 8)
    table = support.oracle_logits(oracle, prompt + tokens)[len(prompt) - 1 : -1].log_softmax(-1)
    settings = {"temperature": 0, "ignore_eos": True, "logprobs": True, "top_logprobs": 3}
    answer = chat(server, messages=messages, max_tokens=2, max_completion_tokens=8, **settings)

    [choice], [output] = answer.choices, server.model.generate([prompt], support.greedy(8))
    assert (choice.message.content, choice.finish_reason) == (output.text, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 8)
    for entry, token, row in zip(choice.logprobs.content, tokens, table, strict=True):
        assert bytes(entry.bytes) == tokenizer.token_bytes(token)
        tops = [top.logprob for top in entry.top_logprobs]
        assert tops == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


def test_the_client_puts_a_stream_together_as_the_whole_answer(server):
    settings = {"messages": HELLO, "model": "tuned", "n": 3, "seed": 1, "max_tokens": 30}
    with server.openai.chat.completions.stream(**settings, logprobs=True) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = sorted(stream.current_completion_snapshot.choices, key=lambda c: c.index)
    for one, whole in zip(streamed, chat(server, **settings, logprobs=True).choices, strict=True):
        assert (one.message.role, one.message.content) == ("assistant", whole.message.content)
        assert one.finish_reason == whole.finish_reason
        assert [x.token for x in one.logprobs.content] == [x.token for x in whole.logprobs.content]
    assert len({(chunk.id, chunk.model, chunk.object) for chunk in chunks}) == 1
    for event in server.events(PATH, settings):
        openai.types.chat.ChatCompletionChunk.model_validate(event, strict=True)


def test_without_a_limit_an_answer_runs_to_the_end_of_the_context(server):
    messages = [{"role": "user", "content": "b" * 230}]
    assert chat(server, messages=messages, ignore_eos=True).usage.total_tokens == 256


def test_a_random_model_is_held_to_a_schema(server):
    blanks = {str(token): -3 for token in (*support.byte_tokens(" \n\t"), support.VOCABULARY["▁"])}
    settings = {"n": 16, "seed": 0, "logit_bias": blanks, "min_tokens": 200, "ignore_eos": True}
    answer = chat(server, response_format=as_schema(SCHEMA), **settings)
    for choice in answer.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert len({choice.message.content for choice in answer.choices}) == 16


def test_json_object_in_chat_and_completions(server):
    closing = {str(token): 6 for token in support.byte_tokens('"}]')}
    settings = {
        "response_format": {"type": "json_object"},
        "logit_bias": closing,
        "n": 8,
        "seed": 0,
    }
    texts = [choice.message.content for choice in chat(server, **settings).choices]
    completed = server.call("/v1/completions", {"prompt": "a", "max_tokens": 200} | settings).json
    texts += [choice["text"] for choice in completed["choices"]]
    assert [type(json.loads(text)) for text in texts] == [dict] * 16


def test_only_strict_false_lets_a_keyword_go_unenforced(server):
    loose = as_schema({"const": [1], "uniqueItems": True})
    loose["json_schema"]["strict"] = False
    assert json.loads(chat(server, response_format=loose).choices[0].message.content) == [1]


def test_the_end_token_has_no_entry_among_the_logprobs(server):
    [choice] = chat(server, logprobs=True, logit_bias={"2": 100}).choices
    assert (choice.message.content, choice.logprobs.content) == ("", [])


def test_blanks_cannot_go_on_for_ever(server):
    blank = {str(support.VOCABULARY["▁"]): 100}
    schema = as_schema({"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1})
    [choice] = chat(server, response_format=schema, logit_bias=blank).choices
    assert (json.loads(choice.message.content), choice.finish_reason) == ([1], "stop")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"messages": []}, "messages: list should have at least 1"),
        ({"messages": None}, "messages is required"),
        ({"messages": ["hi"]}, "messages"),
        ({"messages": [*HELLO, {"role": "king", "content": "a"}]}, "messages[1]: role"),
        ({"messages": [{"role": "user"}]}, "user message needs content"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "nicode"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "has no tool calls"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "has no tool calls"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0]"),
        (
            {
                "tools": [
                    {"type": "function", "function": {"name": "f", "parameters": {"type": "array"}}}
                ]
            },
            "of an object",
        ),
        ({"messages": [{"role": "assistant", "tool_calls": [{}] * 5000}]}, "over 4096 tool calls"),
        ({"tool_choice": "required"}, "there is no tool"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": 5}, "logprobs"),
        ({"reasoning_effort": "heroic"}, "reasoning_effort"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "exclude each other"),
        ({"echo": True}, "echo is not supported"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "not a variable"),
        ({"response_format": {"type": "json_schema"}}, "go together"),
        ({"response_format": as_schema({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": as_schema({"$ref": "other.json"})}, "cannot be enforced"),
        ({"response_format": as_schema({"enum": ["x" * 2**20]})}, "1048576 characters"),
    ],
    ids=range(23),
)
def test_bad_chats(server, body, message):
    response = server.call(PATH, {"messages": HELLO} | body)
    assert response.status == 400 and message in response.json["error"]["message"]


def test_too_long_a_chat_has_the_code_that_clients_look_for(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.openai.chat.completions.create(model="tiny", messages=HELLO * 100)
    assert caught.value.code == "context_length_exceeded"
