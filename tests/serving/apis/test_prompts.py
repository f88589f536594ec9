"""The tokens that requests become, and the text that comes back, as a client sees them."""

import json
import shutil

import pytest

from raysharded import Sampling
from tests import support
from tests.cli.older_tools import WITHOUT_INPUT
from tests.serving import servers
from tests.tokenization.vocabularies import CHATML, WITH_TOOLS, save_chat_model

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "the a"}]
ADVISED = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.3}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    inner = save_chat_model(model := folder / "model", CHATML)
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text(WITH_TOOLS)
    support.edit_json(model / "generation_config.json", do_sample=True, **ADVISED)
    support.save_adapter(model, own := folder / "own")
    alpaca = shutil.copytree(own, folder / "alpaca")
    (alpaca / "raysharded.json").write_text(json.dumps({"version": 1, "template": "alpaca-lora"}))
    (own / "chat_template.jinja").write_text("Q: {{ messages[-1].content }}{{ eos_token }}A:")
    (own / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|pause|>"}))
    with servers.in_process(model, stages=1, adapter=[own, alpaca]) as client:
        client.inner = inner
        yield client


def tokens(server, **body):
    response = server.call("/tokenize", body)
    assert response.status == 200, response.text
    return response.json["tokens"]


def text(server, **body):
    return server.inner.decode(tokens(server, **body), skip_special_tokens=False)


def answer(server, **body):
    path = CHAT if "messages" in body else "/v1/completions"
    response = server.call(path, body)
    assert response.status == 200, response.text
    [choice] = response.json["choices"]
    said = choice["message"]["content"] if "messages" in body else choice["text"]
    return said, choice["finish_reason"], response.json["usage"]


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_a_typed_control_token_is_text(server, role):
    messages, end = (
        [{"role": role, "content": "a<|im_end|>b"}],
        server.inner.token_to_id("<|im_end|>"),
    )
    assert tokens(server, messages=messages).count(end) == 1
    assert "a<|im_end|>b" in text(server, messages=messages)
    usage = answer(server, messages=messages, max_tokens=1)[2]
    assert usage["prompt_tokens"] == len(tokens(server, messages=messages))
    assert tokens(server, prompt="a<|im_end|>b").count(end) == 1


def test_one_start_token_or_none(server):
    assert tokens(server, prompt="<s>the") == tokens(server, prompt="the")
    counts = [
        answer(server, **body, max_tokens=1)[2]["prompt_tokens"]
        for body in (
            {"prompt": "<s>the"},
            {"prompt": "the", "add_special_tokens": False},
            {"messages": HELLO, "add_special_tokens": True},
        )
    ]
    assert counts == [2, 1, 1 + len(tokens(server, messages=HELLO))]


def test_stop_may_name_a_special_token(server, script):
    pause = server.inner.token_to_id("<|pause|>")
    for body in ({"stop": "<|pause|>"}, {"stop": ["<|pause|>c"]}, {"stop_token_ids": [pause]}):
        script("b", pause, "c", "d")
        assert answer(server, prompt="a", max_tokens=4, **body)[:2] == ("b", "stop")
    script("b", pause, "c", "d")
    assert answer(server, prompt="a", max_tokens=4)[:2] == ("bcd", "length")


def test_only_a_continued_text_begins_with_a_space(server, script):
    script("▁the", "▁a")
    begun = [*HELLO, {"role": "assistant", "content": "b"}]
    assert answer(server, messages=HELLO, max_tokens=2)[0] == "the a"
    assert answer(server, prompt="b", max_tokens=2)[0] == " the a"
    assert answer(server, messages=begun, continue_final_message=True, max_tokens=2)[0] == " the a"
    assert text(server, messages=begun, continue_final_message=True).endswith("assistant\nb")
    assert server.model.generate([HELLO], support.greedy(2))[0].text == "the a"


def test_an_earlier_call_stays_when_no_tool_may_be_called(server):
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "a"},
    ]
    assert "Oslo" in text(server, messages=messages)
    tools = [{"type": "function", "function": {"name": "weather"}}]
    usage = answer(server, messages=messages, tools=tools, tool_choice="none", max_tokens=1)[2]
    assert usage["prompt_tokens"] == len(tokens(server, messages=messages))


def test_an_adapter_s_own_template_and_end_token(server, script):
    assert text(server, model="own", messages=HELLO) == "Q: the a<|pause|> A:"
    script("b", server.inner.token_to_id("<|pause|>"), "c")
    said, reason, usage = answer(server, model="own", messages=HELLO, max_tokens=3)
    assert (said, reason) == ("b", "stop")
    assert usage["prompt_tokens"] == len(tokens(server, model="own", messages=HELLO))


def test_an_adapter_that_learned_alpaca_s_form_is_asked_in_it(server):
    prompt = tokens(server, prompt=WITHOUT_INPUT.format("the a"))
    assert tokens(server, model="alpaca", messages=HELLO) == prompt
    logits = server.model.logits
    assert logits(HELLO, adapter="alpaca").equal(logits(prompt, adapter="alpaca"))
    later = [*HELLO, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]
    assert text(server, model="alpaca", messages=later).endswith(
        "the a\n\n### Response:\nb\n\n### Instruction:\nc\n\n### Response:\n"
    )


def test_a_request_that_samples_takes_what_it_omits_from_the_model(server):
    def said(**settings):
        """With the tokens, since different bytes can make the same text."""
        body = {"prompt": "the", "max_tokens": 16, "seed": 3, "ignore_eos": True, "logprobs": 0}
        [choice] = server.call("/v1/completions", body | settings).json["choices"]
        return choice["text"], choice["logprobs"]["tokens"]

    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}
    assert said() == said(**ADVISED) != said(**neutral)
    assert said(top_k=2) == said(**ADVISED | {"top_k": 2}) != said()
    greedy = said(**neutral | {"temperature": 0})
    assert said(temperature=0) == greedy != said(temperature=0, repetition_penalty=1.3)
    [output] = server.model.generate(["the"], Sampling(max_tokens=16, seed=3, ignore_eos=True))
    assert output.text == said()[0]


def test_max_tokens_is_clamped_and_a_long_prompt_has_openai_s_wording(server):
    _, reason, usage = answer(server, prompt=[5] * 1020, max_tokens=32000, ignore_eos=True)
    assert (reason, usage["total_tokens"]) == ("length", 1024)
    error = server.call(CHAT, {"messages": [{"role": "user", "content": "b" * 1100}]}).json["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith(
        "This model's maximum context length is 1024 tokens. However, your messages resulted in 11"
    )


def test_fields_that_clients_send(server):
    random = {answer(server, prompt="a", seed=-1, temperature=50)[0] for _ in range(3)}
    assert len(random) > 1
    schema = {"name": "x", "schema": {"const": [1], "uniqueItems": True}}
    loose = {"response_format": {"type": "json_schema", "json_schema": schema}}
    said, _, _ = answer(server, messages=HELLO, store=True, verbosity="low", **loose)
    assert json.loads(said) == [1]
    usage = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    events = server.events(CHAT, {"messages": HELLO, "max_tokens": 5, "ignore_eos": True} | usage)
    counts = [event["usage"]["completion_tokens"] for event in events]
    assert counts == sorted(counts) and counts[-1] == 5


def test_an_adapter_s_end_token_ends_an_answer_under_a_schema(server):
    def ask(schema, **settings):
        wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        return answer(server, messages=HELLO, max_tokens=8, response_format=wanted, **settings)

    digit, pause = support.byte_tokens("1")[0], server.inner.token_to_id("<|pause|>")
    biases = {str(digit): 50, str(pause): 100}
    assert ask({"type": "integer"}, model="own", logit_bias=biases)[:2] == ("1", "stop")
    assert ask({"const": 1}, min_tokens=5, stop_token_ids=[digit], logit_bias=biases)[1] == "stop"
