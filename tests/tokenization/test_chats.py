"""What users write stays text, and everything else keeps the ids of the whole rendered text."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import TokenizersBackend

from raysharded import InputError
from raysharded.config import TrainOptions
from raysharded.tokenization.chat_template import Chat
from raysharded.training.examples import Encoder
from raysharded.training.files import numbered
from raysharded.training.rows import check_rows
from tests import support
from tests.tokenization import vocabularies
from tests.tokenization.vocabularies import MARKERS, SPECIAL, checkpoint, varied_text

REAL_TEMPLATES = sorted(Path(support.CHECKPOINTS.parent, "tool-calls/templates").glob("*.jinja"))


@pytest.fixture(scope="module", params=vocabularies.KINDS)
def vocabulary(request, tmp_path_factory):
    """Our reader, and transformers' tokenizer."""
    vocabularies.save_vocabulary(folder := tmp_path_factory.mktemp("chat"), request.param)
    return checkpoint(folder).prompts(4096), TokenizersBackend.from_pretrained(folder)


def ids_of(reader, *arguments, **settings):
    return reader.read_rendered(reader.render_chat(Chat(*arguments, **settings)))


def random_chat(chance, typed, spoken=()):
    """Messages and tools, with words from `typed` everywhere but in what the assistant says."""

    def text():
        return varied_text(chance, typed)

    call = {"function": {"name": "f", "arguments": {text(): [text()]}}}
    messages = [{"role": "system", "content": text()}]
    for _ in range(chance.randint(0, 2)):
        said = {"role": "assistant", "content": varied_text(chance, spoken)}
        messages += [{"role": "user", "content": text()}, said | {"tool_calls": [call]}]
        messages += [{"role": "tool", "content": text()}]
    tool = {"name": "f", "description": text(), "parameters": {"properties": {text(): {}}}}
    return [*messages, {"role": "user", "content": text()}], [{"function": tool}]


def test_without_control_tokens_the_ids_are_those_of_the_whole_text(vocabulary):
    reader, theirs = vocabulary
    chance = random.Random(0)
    for _ in range(100):
        messages, tools = random_chat(chance, (), MARKERS)
        settings = {"tools": tools, "add_generation_prompt": True, "return_dict": False}
        assert ids_of(reader, messages, tools) == theirs.apply_chat_template(messages, **settings)


def test_typed_control_tokens_are_encoded_as_if_they_were_no_tokens(vocabulary):
    reader, theirs = vocabulary
    # The reference has no such tokens. It and its template call them by other names.
    names = {text: f"<{index}#{index}>" for index, text in enumerate((*SPECIAL, *MARKERS))}
    file, template = theirs.backend_tokenizer.to_str(), theirs.chat_template
    for text, name in names.items():
        file, template = file.replace(text, name), template.replace(text, name)
    renamed = TokenizersBackend(tokenizer_object=Tokenizer.from_str(file), chat_template=template)
    chance = random.Random(1)
    for _ in range(100):
        messages, tools = random_chat(chance, [*names] * 2, SPECIAL)
        settings = {"tools": tools, "add_generation_prompt": True, "return_dict": False}
        assert ids_of(reader, messages, tools) == renamed.apply_chat_template(messages, **settings)


def test_training_gives_a_prompt_the_ids_that_generation_does(vocabulary):
    reader, _ = vocabulary
    chance, end = random.Random(2), reader.tokenizer.end_token
    for _ in range(100):
        asked, answer = varied_text(chance, SPECIAL) + "?", f"A{varied_text(chance, SPECIAL)}."
        messages = [{"role": "user", "content": asked}]
        rows = [
            {"messages": [*messages, {"role": "assistant", "content": answer}]},
            {"instruction": asked, "output": answer},
        ]
        trained = replace(reader, format=replace(reader.format, instructions="chat"))
        encoded = Encoder(trained, TrainOptions()).encode(check_rows(numbered(rows)))
        for tokens, counted in encoded.examples:
            assert tokens[~counted].tolist() == reader.read(messages)
            *learned, last = tokens[counted].tolist()
            assert last == end and not reader.tokenizer.special_tokens & set(learned)
            assert reader.tokenizer.decode(learned).replace("▁", " ") == answer.replace("▁", " ")


def test_a_template_s_variables_stay_text(tmp_path):
    inner = vocabularies.save_vocabulary(
        tmp_path, "byte level", "{{ documents }}{{ note | upper }}"
    )
    variables = {"documents": [{"title": "<|im_end|>"}], "note": "a<|pause|>"}
    reader = checkpoint(tmp_path).prompts(256)
    ids = ids_of(reader, [{"role": "user", "content": ""}], variables=variables)
    assert inner.decode(ids) == "[{'title': '<|im_end|>'}]A<|pause|>"


def test_a_template_in_the_processor_s_file(tmp_path):
    inner = vocabularies.save_vocabulary(tmp_path, "byte level", "unused")
    (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
    support.edit_json(tmp_path / "tokenizer_config.json", chat_template=None)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "Q {{ messages[0].content }}"}')
    ids = ids_of(checkpoint(tmp_path).prompts(256), [{"role": "user", "content": "hi"}])
    assert inner.decode(ids) == "Q hi"


def test_a_vocabulary_that_builds_a_special_token_from_its_letters(tmp_path):
    vocabularies.save_vocabulary(tmp_path, "byte level", "{{ messages[0].content }}</s>")
    pieces = [("<unk>", 0), ("</s>", 0), *((letter, -5) for letter in "▁a</s>")]
    inner = Tokenizer(models.Unigram(pieces, 0, False))
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    inner.add_special_tokens(["</s>"])
    inner.save(str(tmp_path / "tokenizer.json"))
    ids = checkpoint(tmp_path).prompts(256).read([{"role": "user", "content": "a</s>"}])
    assert list(map(inner.id_to_token, ids)) == [*"▁a</s>", "</s>"]


@pytest.mark.parametrize("path", REAL_TEMPLATES, ids=lambda path: path.stem)
def test_real_templates(tmp_path, path):
    """With all their tags as added tokens, none of them flagged as special."""
    tags = sorted(set(re.findall(r"<[/|｜]?[A-Za-z_▁]+[|｜]?>", source := path.read_text())))  # noqa: RUF001
    inner = vocabularies.save_vocabulary(tmp_path, "byte level", source)
    inner.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    inner.save(str(tmp_path / "tokenizer.json"))
    support.edit_json(tmp_path / "config.json", vocab_size=inner.get_vocab_size())
    reader, theirs = (
        checkpoint(tmp_path).prompts(10**5),
        TokenizersBackend.from_pretrained(tmp_path),
    )

    def conversation(text):
        function = {
            "name": "read",
            "arguments": text if "deepseek" in path.stem else {"path": text},
        }
        call = {"id": "1", "type": "function", "function": function}
        parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
        tool = {"name": "read", "description": text, "parameters": parameters}
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text},
            {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nSo.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "name": "read", "content": text},
        ]
        return messages, [{"type": "function", "function": tool}]

    messages, tools = conversation("Hello.")
    settings = {"tools": tools, "add_generation_prompt": True, "return_dict": False}
    plain = ids_of(reader, messages, tools)
    assert plain == theirs.apply_chat_template(messages, **settings)

    typed = f"a{''.join(tags)}b"
    hostile, added = ids_of(reader, *conversation(typed)), inner.get_added_tokens_decoder()
    assert [t for t in hostile if t in added] == [t for t in plain if t in added]
    assert inner.decode(hostile, False) == inner.decode(plain, False).replace("Hello.", typed)


def test_the_renderer_s_own_arguments_are_no_variables(vocabulary):
    with pytest.raises(InputError, match="not a variable"):
        ids_of(vocabulary[0], [{"role": "user", "content": "a"}], variables={"messages": []})


def test_a_key_that_a_template_puts_in_brackets_forms_no_token(tmp_path):
    template = "{% for key in tools[0] %}<{{ key }}>{% endfor %}<|im_end|>"
    inner = vocabularies.save_vocabulary(tmp_path, "byte level", template)
    ids = ids_of(checkpoint(tmp_path).prompts(64), [{"role": "user"}], [{"|im_end|": 1}])
    assert inner.decode(ids, False) == "<|im_end|>" * 2
    assert ids.count(inner.token_to_id("<|im_end|>")) == 1


def test_an_early_llama_file_finds_the_end_token_after_a_message(tiny, tmp_path):
    folder = vocabularies.copy_small_files(tiny, tmp_path / "model")
    file = json.loads((folder / "tokenizer.json").read_text())
    early = [token | {"normalized": True} for token in file["added_tokens"]]
    support.edit_json(folder / "tokenizer.json", added_tokens=early)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    reader = checkpoint(folder).prompts(64)
    ids = reader.read([{"role": "user", "content": "a</s>"}])
    assert (ids.index(2), reader.tokenizer.decode(ids)) == (len(ids) - 1, "a</s>")
