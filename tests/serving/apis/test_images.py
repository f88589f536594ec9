"""One image through every interface, against transformers' processor and model."""

import base64
import io
import json

import pytest
from PIL import Image

from raysharded import Sampling
from tests.models.seeing import LETTERS, NEW_TOKENS, expected, png, save_model
from tests.serving import servers
from tests.serving.apis.test_rpc_chat import chat, pb


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def seeing(saved):
    with servers.in_process(saved[0]) as client:
        yield client


def body_for(path, data):
    encoded, common = base64.b64encode(data).decode(), {"temperature": 0, "logit_bias": LETTERS}
    url = f"data:image/png;base64,{encoded}"
    if path == "/v1/responses":
        parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "what"}]
        given = {"input": [{"role": "user", "content": parts}], "max_output_tokens": NEW_TOKENS}
        return common | given
    image = {"type": "image_url", "image_url": {"url": url}}
    if path == "/v1/messages":
        source = {"type": "base64", "media_type": "image/png", "data": encoded}
        image = {"type": "image", "source": source}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "what"}]}]
    return common | {"model": "tiny", "messages": messages, "max_tokens": NEW_TOKENS}


TEXTS = {
    "/v1/chat/completions": lambda answer: answer["choices"][0]["message"]["content"],
    "/v1/messages": lambda answer: answer["content"][0]["text"],
    "/v1/responses": lambda answer: answer["output"][0]["content"][0]["text"],
}


def test_every_interface_gives_transformers_answer(saved, seeing, tmp_path):
    wanted = [expected(*saved, png(seed)) for seed in range(2)]
    assert wanted[0] != wanted[1]
    settings = {"temperature": 0, "max_tokens": NEW_TOKENS, "logit_bias": LETTERS}
    for seed, text in enumerate(wanted):
        (file := tmp_path / f"{seed}.png").write_bytes(data := png(seed))
        for path, text_of in TEXTS.items():
            assert text_of(seeing.call(path, body_for(path, data)).json) == text
        message = pb.Message(role="user", content="what", images=[data])
        assert chat(seeing, messages=[message], sampling=settings)[0].message.content == text
        for image in (data, file, str(file), Image.open(io.BytesIO(data))):
            parts = [{"type": "image", "image": image}, {"type": "text", "text": "what"}]
            answer = seeing.model.chat([{"role": "user", "content": parts}], Sampling(**settings))
            assert answer.text == text


def test_only_the_same_image_comes_from_the_cache(seeing):
    def usage(seed):
        path = "/v1/chat/completions"
        return seeing.call(path, body_for(path, png(seed, (80, 80)))).json["usage"]

    cached = [usage(seed)["prompt_tokens_details"]["cached_tokens"] for seed in (5, 6, 5)]
    assert cached[:2] == [0, 0] and cached[2] >= 64
    counted = seeing.call("/v1/messages/count_tokens", body_for("/v1/messages", png(5, (80, 80))))
    assert counted.json["input_tokens"] == usage(5)["prompt_tokens"]


@pytest.mark.parametrize("path", TEXTS)
def test_a_broken_oversized_or_remote_image_gets_a_400(seeing, path):
    huge = io.BytesIO()
    Image.new("1", (8000, 8000)).save(huge, "PNG")
    bodies = [body_for(path, data) for data in (png(0)[:200], b"text", huge.getvalue())]
    if path != "/v1/messages":
        inline = f"data:image/png;base64,{base64.b64encode(b'text').decode()}"
        bodies.append(json.loads(json.dumps(bodies[1]).replace(inline, f"{seeing.url}/a.png")))
    for body in bodies:
        response = seeing.call(path, body)
        assert response.status == 400 and "image" in response.json["error"]["message"].lower()
