"""Bodies are validated with the `openai` package's types, which come from the specification."""

import asyncio
import json

import pytest

from raysharded import Sampling
from tests import support
from tests.serving.servers import openai
from tests.support import VOCABULARY, byte_tokens

GREEDY = {"temperature": 0, "ignore_eos": True}


def complete(server, **body):
    response = server.call("/v1/completions", body)
    assert response.status == 200, response.text
    return openai.types.Completion.model_validate(response.json, strict=True)


def joined(server, **body):
    """A stream's choices, put together as a whole answer's would be."""
    choices = {}
    for event in server.events("/v1/completions", body):
        [piece] = event["choices"]
        whole = choices.setdefault(piece["index"], piece)
        if whole is not piece:
            assert whole["finish_reason"] is None
            whole.update(text=whole["text"] + piece["text"], finish_reason=piece["finish_reason"])
            for name, values in (piece["logprobs"] or {}).items():
                whole["logprobs"][name] += values
    return [openai.types.CompletionChoice(**choices[index]) for index in sorted(choices)]


@pytest.mark.parametrize("prompts", [["the a", "中文 🙂"], [[1, 270], [1, 5, 6]]])
def test_n_answers_to_each_prompt(server, prompts):
    settings = {"max_tokens": 12, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 0.5}
    expected = [
        server.model.generate([prompt], Sampling(seed=seed, **settings))[0]
        for prompt in prompts
        for seed in (7, 8, 9)
    ]
    answer = complete(server, prompt=prompts, n=3, best_of=3, seed=7, **settings)
    assert [(c.index, c.text, c.finish_reason) for c in answer.choices] == [
        (index, output.text, output.finish_reason) for index, output in enumerate(expected)
    ]
    assert joined(server, prompt=prompts, n=3, seed=7, **settings) == answer.choices
    usage, read = answer.usage, server.runtime.prompts.read
    assert usage.prompt_tokens == sum(len(read(prompt)) for prompt in prompts)
    assert usage.completion_tokens == sum(len(output.token_ids) for output in expected)
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


def test_usage_is_a_stream_s_last_chunk_if_asked_for(server):
    body = {"prompt": support.random_prompt(40, 91), "max_completion_tokens": 5, **GREEDY}
    assert all(event["usage"] is None for event in server.events("/v1/completions", body))
    last = server.events("/v1/completions", body | {"stream_options": {"include_usage": True}})[-1]
    assert last["choices"] == [] and last["usage"] == {
        "prompt_tokens": 40,
        "completion_tokens": 5,
        "total_tokens": 45,
        "prompt_tokens_details": {"cached_tokens": 32},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }


@pytest.mark.parametrize("new_tokens", [0, 4])
def test_echo_scores_the_prompt_as_transformers_does(server, oracle, new_tokens):
    prompt = support.random_prompt(70, 3)
    tokens = prompt + support.oracle_greedy(oracle, prompt, 4)[:new_tokens]
    table = support.oracle_logits(oracle, tokens)[:-1].log_softmax(-1)
    body = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": new_tokens, **GREEDY}
    for _ in ("cold", "with its prefix cached"):
        [whole] = server.call("/v1/completions", body).json["choices"]
        [streamed] = server.events("/v1/completions", body | {"max_tokens": 0})[0]["choices"]
        logprobs = whole["logprobs"]
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        expected = table[range(len(table)), tokens[1:]].tolist()
        assert logprobs["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
        assert streamed["logprobs"]["token_logprobs"][1:] == pytest.approx(expected[:69], abs=1e-3)
        best = [max(top.values()) for top in logprobs["top_logprobs"][1:]]
        assert best == pytest.approx(table.amax(-1).tolist(), abs=1e-3)
        pairs = zip(logprobs["tokens"][1:], logprobs["top_logprobs"][1:], strict=True)
        assert all(token in top for token, top in pairs)


def test_offsets_point_into_the_echoed_text(server):
    body = {"prompt": "the 中 a", "echo": True, "logprobs": 0, "max_tokens": 2}
    bias = {"logit_bias": {str(VOCABULARY["aE"]): 100}}
    [choice] = server.call("/v1/completions", body | bias).json["choices"]
    assert choice["text"] == "the 中 aaEaE"
    spelled = ["<s>", " the", " ", r"bytes:\xe4", r"bytes:\xb8", r"bytes:\xad", " a", "aE", "aE"]
    assert choice["logprobs"]["tokens"] == spelled
    assert choice["logprobs"]["text_offset"] == [0, 0, 3, 4, 4, 4, 5, 7, 9]


def test_logit_bias_matches_transformers(server, oracle):
    prompt = support.random_prompt(9)
    bias = {support.oracle_greedy(oracle, prompt, 1)[0]: -100.0, 270: 2.5}
    listed = [[[token], value] for token, value in bias.items()]
    expected = support.oracle_greedy(oracle, prompt, 12, sequence_bias=listed)
    [output] = server.model.generate([prompt], support.greedy(12, logit_bias=bias))
    assert output.token_ids == expected != support.oracle_greedy(oracle, prompt, 12)
    answer = complete(server, prompt=prompt, max_tokens=12, logit_bias=bias, **GREEDY)
    assert answer.choices[0].text == output.text


@pytest.mark.parametrize(
    ("tokens", "settings", "text"),
    [
        ([*byte_tokens("🙂中"), "</s>"], {}, "🙂中"),
        (byte_tokens("🙂🙂"), {"max_tokens": 5}, "🙂\ufffd"),
        (["aE", "N", "Db"], {"stop": ["END"]}, "a"),
    ],
)
def test_a_stream_joined_is_the_whole_text(server, script, tokens, settings, text):
    script(*tokens)
    assert complete(server, prompt="the", **settings).choices[0].text == text
    script(*tokens)
    assert joined(server, prompt="the", **settings)[0].text == text


def test_every_parameter_in_the_specification_is_known(server):
    from openai.types import completion_create_params as completions
    from openai.types.chat import completion_create_params as chat

    for path, params, body in (
        ("/v1/completions", completions, {"prompt": "a"}),
        ("/v1/chat/completions", chat, {"messages": [{"role": "user", "content": "a"}]}),
    ):
        names = params.CompletionCreateParamsStreaming.__annotations__
        assert server.call(path, dict.fromkeys(names) | body | {"max_tokens": 1}).status == 200
        for name in names:
            answer = server.call(path, body | {"max_tokens": 1, name: [{"odd": 1}]})
            assert answer.status < 500 and f"{name!r} is not a known" not in answer.text


@pytest.mark.parametrize(
    ("body", "status", "message", "param"),
    [
        (b"{", 400, "not valid JSON", None),
        (b"[" * 10**5, 400, "not valid JSON", None),
        (b"[]", 400, "JSON object", None),
        ({"prompt": None}, 400, "prompt is required", "prompt"),
        ({"prompt": ""}, 400, "empty", None),
        ({"prompt": [[1], {}]}, 400, "list of token ids", "prompt"),
        ({"prompt": [True]}, 400, "list of token ids", "prompt"),
        ({"prompt": [5] * 300, "stream": True}, 400, "maximum context length is 256", None),
        ({"prompt": [5] * 256}, 400, "256 tokens, and 1 more must fit", None),
        ({"prompt": "\ud800"}, 400, "Unicode", None),
        ({"prompt": ["a"] * 257}, 400, "at most 256 prompts", "prompt"),
        ({"prompt": ["a"] * 9, "n": 128}, 400, "over 1024", "n"),
        ({"prompt": [[5] * 200] * 2, "n": 128, "echo": True, "logprobs": 20}, 400, "echo", "echo"),
        ({"n": 129}, 400, "128", "n"),
        ({"temperature": "hot"}, 400, "temperature", "temperature"),
        ({"max_tokens": -1}, 400, "max_tokens", "max_tokens"),
        ({"logit_bias": {"9999": 1}}, 400, "9999 is outside", None),
        ({"logit_bias": {"5": 101}}, 400, "100", "logit_bias"),
        ({"best_of": 2}, 400, "best_of is not supported", "best_of"),
        ({"suffix": "end"}, 400, "suffix is not supported", "suffix"),
        ({"use_beam_search": True}, 400, "is not supported", "use_beam_search"),
        ({"guided_regex": "a+"}, 400, "is not supported", "guided_regex"),
        ({"model": "other"}, 404, "'other' is not served", "model"),
        ({"prompt": "a" * 2**24}, 413, "larger than", None),
    ],
    ids=range(24),
)
def test_bad_requests(server, body, status, message, param):
    response = server.call(
        "/v1/completions", body if type(body) is bytes else {"prompt": "a"} | body
    )
    error = openai.types.ErrorObject.model_validate(response.json["error"], strict=True)
    assert (response.status, error.type, error.param) == (status, "invalid_request_error", param)
    assert message in error.message
    server.run(asyncio.sleep(0))  # The handler ends in the turn in which it answers.
    assert server.service.admitted == server.service.preparing == 0


def test_what_clients_send_to_mean_nothing(server):
    expected = complete(server, prompt="a", **GREEDY).choices
    for stop in ("", [""], []):
        harmless = {"top_p": 0, "logprobs": False, "stop": stop, "suffix": "", "user": "u"}
        assert complete(server, prompt="a", ignore_eos=True, **harmless).choices == expected


def test_a_byte_order_mark_makes_no_difference(server):
    body = json.dumps({"prompt": "中", **GREEDY}, ensure_ascii=False)
    answers = [
        server.call("/v1/completions", body.encode(x)) for x in ("utf-8", "utf-8-sig", "utf-16")
    ]
    assert len({answer.json["choices"][0]["text"] for answer in answers}) == 1


def test_tokenize_and_back(server):
    text = "the 中文" * 60
    answer = server.call(
        "/tokenize", {"model": "tuned", "prompt": text, "return_token_strs": True}
    ).json
    assert answer["count"] == len(answer["tokens"]) > answer["max_model_len"] == 256
    assert answer["token_strs"][:2] == ["<s>", "▁the"]
    assert server.call("/detokenize", {"tokens": answer["tokens"][1:]}).json == {"prompt": text}
    bare = server.call("/tokenize", {"prompt": text, "add_special_tokens": False}).json
    assert bare["tokens"] == answer["tokens"][1:]
    chat = server.call("/tokenize", {"messages": [{"role": "user", "content": "a"}]}).json
    assert server.call("/detokenize", {"tokens": chat["tokens"]}).json == {"prompt": "<s> [a]:"}
    assert server.call("/detokenize", {"tokens": [-1]}).status == 400
    assert server.call("/tokenize", {"prompt": "a" * (2**20 + 1)}).status == 413
