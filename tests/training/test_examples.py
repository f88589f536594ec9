"""Which tokens a row becomes, and which of them count."""

import shutil
from dataclasses import replace
from datetime import datetime

import pytest
from transformers import AutoTokenizer

from raysharded import InputError
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import LoadOptions, TrainOptions
from raysharded.tokenization.alpaca import alpaca
from raysharded.tokenization.prompts import PromptFormat
from raysharded.training import examples, parallel
from raysharded.training.files import numbered
from raysharded.training.rows import check_rows

TURNS = "{% for m in messages %}<s>{{ m.role }}\n CONTENT</s>\n{% endfor %}"
TURNS = (
    TURNS.replace(" CONTENT", "{{ m.content }}") + "{{ '<s>assistant\n' * add_generation_prompt }}"
)
CHAT = [
    {"role": role, "content": content}
    for role, content in zip(
        ["system", *["user", "assistant"] * 3, "user"],
        ["Be brief.", "Hi", "Hello.", "2+2?", "Four", "Why?", "Just so!", "Bye"],
        strict=True,
    )
]


class Reader:
    def __init__(self, folder, template=None):
        self.inner = AutoTokenizer.from_pretrained(folder)
        self.inner.pad_token = self.inner.eos_token
        if template is not None:
            self.inner.chat_template = template
        self._reader = Checkpoint(LoadOptions(model=folder)).prompts(2048)
        self.tokenizer = self._reader.tokenizer

    def prompts(self, cutoff=2048, template=None):
        own = PromptFormat(
            {"default": self.inner.chat_template} if self.inner.chat_template else {}
        )
        own = replace(own, instructions=template)
        return replace(self._reader, context=cutoff, format=own, today=datetime(2020, 1, 2))

    def encode(self, *rows, cutoff=2048, **options):
        reader = self.prompts(cutoff, options.get("template"))
        return examples.Encoder(reader, TrainOptions(**options)).encode(check_rows(numbered(rows)))

    def counted(self, example):
        return self.inner.decode(example.tokens[example.counted])


@pytest.fixture(scope="module")
def reader(tiny):
    return Reader(tiny, TURNS)


def test_exactly_the_answers_and_their_end_markers_count(reader):
    """Field case 19."""
    [example] = reader.encode({"messages": CHAT}).examples
    assert reader.counted(example) == "Hello.</s>Four</s>Just so!</s>"
    whole = reader.inner.apply_chat_template(CHAT[:-1], return_dict=False)
    assert example.tokens.tolist() == whole[: len(example.tokens)]


def test_so_they_do_with_a_real_template(smollm):
    reader = Reader(smollm)
    [example] = reader.encode(
        {"messages": [*CHAT[1:4], CHAT[4] | {"weight": 0}, *CHAT[5:]]}
    ).examples
    assert reader.counted(example) == "Hello.<|im_end|>Just so!<|im_end|>"
    prompt = reader.prompts().read(CHAT[1:6])
    assert example.tokens[: len(prompt)].tolist() == prompt


def test_a_template_that_rewrites_earlier_turns_gives_an_example_per_answer(tiny):
    reader = Reader(tiny)
    found = reader.encode({"messages": CHAT}).examples
    assert list(map(reader.counted, found)) == ["Hello.</s>", "Four</s>", "Just so!</s>"]
    for example, turn in zip(found, (2, 4, 6), strict=True):
        assert example.tokens[~example.counted].tolist() == reader.prompts().read(CHAT[:turn])


OPENS = TURNS.replace("'<s>assistant\n'", "'<s>assistant\n<think>\n'")
DROPS = TURNS.replace("m.content", "m.content.split('</think>')[-1]")


@pytest.mark.parametrize(
    ("template", "answer", "learned"),
    [
        (OPENS, {"content": "<think>\nhm</think>4"}, "hm</think>4"),
        (OPENS, {"content": "4", "reasoning_content": "hm"}, "hm\n</think>\n\n4"),
        (OPENS, {"content": "4"}, "\n</think>\n\n4"),
        (DROPS, {"content": "<think>hm</think>4"}, "<think>hm</think>4"),
        (TURNS, {"content": "4", "reasoning_content": "hm"}, "<think>\nhm\n</think>\n\n4"),
    ],
    ids=range(5),
)
def test_thinking_is_learned_as_the_model_would_write_it(tiny, template, answer, learned):
    reader = Reader(tiny, template)
    [example] = reader.encode({"messages": [CHAT[1], {"role": "assistant"} | answer]}).examples
    assert reader.counted(example) == f"{learned}</s>"


def test_tool_calls_are_learned_or_refused(tiny, reader):
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}],
    }
    writing = Reader(
        tiny,
        TURNS.replace(
            "m.content", "m.tool_calls[0].function | tojson if m.tool_calls else m.content"
        ),
    )
    [example] = writing.encode({"messages": [CHAT[1], call]}).examples
    assert writing.counted(example) == '{"name": "add", "arguments": {"a": 1}}</s>'
    with pytest.raises(InputError, match="leaves this row's tool calls out"):
        reader.encode({"messages": [CHAT[1], call]})


def test_a_template_prints_the_day_on_which_the_run_began(tiny):
    reader = Reader(tiny, "{{ strftime_now('%d %b %Y') }}" + TURNS)
    [example] = reader.encode({"messages": CHAT}).examples
    assert reader.inner.decode(example.tokens).startswith("02 Jan 2020")


def test_a_chat_needs_a_template(tiny):
    with pytest.raises(InputError, match=r"row 2: .*no chat template"):
        Reader(tiny, "").encode({"text": "a"}, {"messages": CHAT})


@pytest.mark.parametrize(
    ("row", "options", "prompt"),
    [
        ({"instruction": "Add", "output": "the sum"}, {}, alpaca("Add")),
        (
            {"instruction": "Add", "output": "the sum"},
            {"template": "llmtune"},
            alpaca("Add", "", True),
        ),
        ({"instruction": "Add", "input": "1", "output": "the sum"}, {}, alpaca("Add", "1")),
        (
            {"prompt": "It is ", "completion": "the sum"},
            {},
            "It is ",
        ),  # Joined, "▁the" is one token.
        ({"prompt": "Add", "response": "the sum"}, {"data_type": "gpt4all"}, "Add\n"),
    ],
)
def test_a_prompt_has_the_tokens_that_generation_gives_it(reader, row, options, prompt):
    [example] = reader.encode(row, **options).examples
    assert example.tokens[~example.counted].tolist() == reader.prompts().read(prompt)
    assert reader.inner.decode(example.tokens) == f"<s> {prompt}the sum</s>"


def test_long_and_empty_rows_are_counted(reader, logged):
    texts = [("a", "b"), ("a", "b" * 30), ("a" * 30, "b"), ("a", " ")]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in texts]
    encoded = reader.encode(*rows, cutoff=10)
    assert list(map(reader.counted, encoded.examples)) == ["b</s>", "b" * 8]
    examples.report(encoded, 10)
    assert "1 row(s) were cut to 10 tokens. The first: The dataset, row 2" in logged.text
    assert "2 row(s) were skipped" in logged.text
    with pytest.raises(InputError, match="Nothing is left"):
        examples.report(reader.encode(*rows[2:], cutoff=10), 10)

    older = {"truncate": "left", "train_on_prompt": True, "cutoff": 10}
    [example] = reader.encode(rows[2], **older).examples
    assert (example.tokens[0], reader.counted(example)) == (1, "aaaaaaab</s>")
    [example] = reader.encode(rows[2], data_type="gpt4all", use_eos_token=False, **older).examples
    assert (reader.inner.decode(example.tokens), reader.counted(example)) == ("<s> aaa\nb", "b")


def test_a_long_text_is_divided_and_none_of_it_lost(reader, monkeypatch):
    monkeypatch.setattr(examples, "_SLICE", 40)
    text = "the quick fox\n" * 20 + "z" * 100
    encoded = reader.encode({"text": text}, cutoff=16)
    assert max(len(example.tokens) for example in encoded.examples) == 16
    predicted = [token for example in encoded.examples for token in example.tokens[example.counted]]
    assert (predicted, encoded.cut) == ([*reader.tokenizer.encode(text)[1:], 2], [])


@pytest.mark.parametrize(
    "row",
    [
        {"text": "<s>the a</s>"},
        {"prompt": "<s>the", "completion": " a</s>"},
        {"instruction": "the", "output": "a</s>"},
    ],
)
@pytest.mark.parametrize("adds_end", [False, True])
def test_one_start_token_and_one_end_token(tiny, tmp_path, row, adds_end):
    inner = AutoTokenizer.from_pretrained(folder := shutil.copytree(tiny, tmp_path / "model"))
    inner.add_bos_token, inner.add_eos_token = True, adds_end
    inner.save_pretrained(folder)
    [(tokens, counted)] = Reader(folder).encode(row).examples
    assert tokens[0] == 1 and tokens[-1] == 2 and not {1, 2} & set(tokens[1:-1].tolist())
    assert inner.decode(tokens[counted]).endswith("a</s>")


def test_an_instruction_s_system_text_and_a_row_s_variables_are_used(tiny):
    reader = Reader(tiny, "{{ mood }}" + TURNS)
    row = {"system": "Be brief.", "instruction": "Add", "input": "1", "output": "2"}

    def prompt(row, **options):
        [example] = reader.encode(row, **options).examples
        return reader.inner.decode(example.tokens[~example.counted]).replace("> ", ">")

    assert prompt(row) == f"<s>Be brief.\n\n{alpaca('Add', '1')}"
    assert prompt(row, template="chat") == (
        "<s>system\nBe brief.</s>\n<s>user\nAdd\n\n1</s>\n<s>assistant\n"
    )
    assert prompt({"messages": CHAT[1:3], "chat_template_kwargs": {"mood": "b"}}).startswith("b<s>")


def test_rows_are_tokenized_in_batches_with_progress(reader, monkeypatch):
    rows = [{"instruction": f"Say {n}.", "output": str(n)} for n in range(1500)]
    rows[7:9] = {"messages": CHAT}, {"text": "the a"}
    alone = [reader.encode(row).examples for row in rows[:20]]
    calls, progress, batch = [], [], reader.tokenizer.encode_batch
    monkeypatch.setattr(reader.tokenizer, "encode_batch", lambda t: calls.append(t) or batch(t))
    encoder = examples.Encoder(reader.prompts(), TrainOptions())
    encoded = encoder.encode(check_rows(numbered(rows)), lambda *done: progress.append(done))
    assert len(calls) < 30 and progress == [(1024, 1500), (1500, 1500)]
    for [one], together in zip(alone, encoded.examples, strict=False):
        assert [part.tolist() for part in one] == [part.tolist() for part in together]


def test_the_hash_of_rows_is_a_stored_format(reader):
    rows = [{"instruction": "a", "output": "b"}, {"messages": CHAT[1:3]}, {"input_ids": [1, 5]}]
    assert (
        reader.encode(*rows).rows_hash
        == "407e02036f671a45ae02ed1d2f012566a0f2361ad066d1aa72f3a869644bda54"
    )


def test_worker_processes_give_what_one_process_does(reader, monkeypatch):
    monkeypatch.setattr(parallel, "_LEAST_ROWS", 1)
    monkeypatch.setattr(parallel, "_PART_ROWS", 7)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    rows = [{"instruction": "Say </s>.", "output": "a" * n} for n in range(40)] + [
        {"messages": CHAT}
    ]
    encoder, progress = examples.Encoder(reader.prompts(64, "chat"), TrainOptions()), []
    checked = check_rows(numbered(rows))
    encoded = parallel.encode_rows(encoder, checked, lambda done, _: progress.append(done))
    assert encoded == encoder.encode(checked) and encoded.cut and encoded.skipped
    assert progress == [7, 14, 21, 28, 35, 41]
    with pytest.raises(InputError, match="row 42: Token id 9999"):
        parallel.encode_rows(encoder, check_rows(numbered([*rows, {"input_ids": [1, 9999]}] * 2)))


def test_a_spelled_end_token_ends_every_turn_once(reader):
    spelled = [m | {"content": m["content"] + "</s>" * (m["role"] == "assistant")} for m in CHAT]
    assert reader.encode({"messages": spelled}).tokens == reader.encode({"messages": CHAT}).tokens


@pytest.mark.parametrize("template", ["alpaca-lora", "chat"])
def test_without_use_eos_token_only_a_row_s_own_end_token_is_learned(reader, template):
    rows = [{"instruction": "a", "output": output} for output in ("b", "b</s>")]
    found = reader.encode(*rows, template=template, use_eos_token=False).examples
    assert list(map(reader.counted, found)) == ["b", "b</s>"]


def test_history_is_learned_in_the_run_s_template(tiny, reader):
    row = {"history": [["a", "b"]], "instruction": "c", "output": "d"}
    plain = Reader(tiny, "")
    first, second = plain.encode(row).examples
    assert [plain.counted(first), plain.counted(second)] == ["b</s>", "d</s>"]
    assert plain.inner.decode(second.tokens) == f"<s> {alpaca('c', history=[('a', 'b')])}d</s>"
    [chat] = reader.encode(row, template="chat").examples
    assert reader.counted(chat) == "b</s>d</s>"


def test_a_call_is_learned_whole_where_the_template_parts_inside_a_tag(tiny):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add"}}]}
    writing = "'</think>' ~ m.tool_calls[0].function.name if m.tool_calls else m.content"
    reader = Reader(tiny, OPENS.replace("m.content", writing))
    [example] = reader.encode({"messages": [CHAT[1], call]}).examples
    assert reader.counted(example) == "</think>add</s>"


def test_rows_end_with_the_token_that_generation_stops_at(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<unk>"}')
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    encoder = examples.Encoder(Checkpoint(LoadOptions(model=folder)).prompts(64), TrainOptions())
    assert encoder.encode(check_rows(numbered([{"text": "a"}]))).tokens[-1] == 2
