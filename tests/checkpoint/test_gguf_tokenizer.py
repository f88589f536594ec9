"""The tokenizer, templates and defaults in a GGUF file, against llama.cpp's and transformers'."""

import json
import pickle
import random

import pytest
from gguf import TokenType
from tokenizers import models, pre_tokenizers, trainers
from tokenizers.tokenizers import Tokenizer
from transformers import AutoTokenizer

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.gguf.header import read_header
from raysharded.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from raysharded.checkpoint.gguf.tokenizer import Vocabulary
from raysharded.config import LoadOptions
from raysharded.tokenization.chat_template import Chat
from tests import support
from tests.checkpoint.tiny_gguf import METADATA, SOURCE, run_llama_cpp, write, write_llama

# Capitals only begin words, since llama.cpp departs from the makers' patterns inside them.
WORDS = [
    *("the", " The", " HTTP", "it's", " WE'LL", "don't", "naïve", "привет", "мир", "你好", "世界"),
    *("こんにちは", "안녕", "1", "23", "4567", "3.14", "½", "🦙", "...", "!?", "(x)", "a/b", "$"),
    *(" ", " ", " ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", "。", "“", "=", "`", "_id"),
]
TEXT = "".join(random.Random(0).choices(WORDS, k=3000))
CONTROLS = ["<|start|>", "<|end|>", "<|endoftext|>"]


def opened(model, **options):
    return Checkpoint(LoadOptions(model=model, **options))


def vocabulary_of(path):
    return Vocabulary(read_header(path))


def llama_cpp_tokens(path, text, tmp_path):
    (file := tmp_path / "text").write_bytes(text.encode())
    result = run_llama_cpp("llama-tokenize", "-m", path, "-f", file, "--ids", "--no-escape")
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def byte_level():
    """Its merges reach across words, so that any other split gives other tokens."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    trained.train_from_iterator([TEXT], trainer)
    model = json.loads(trained.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return METADATA | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": [*CONTROLS, "<think>", *tokens, "[PAD]1"],
        "tokenizer.ggml.token_type": [
            *[TokenType.CONTROL] * len(CONTROLS),
            TokenType.USER_DEFINED,
            *[TokenType.NORMAL] * len(tokens),
            TokenType.UNUSED,
        ],
        "tokenizer.ggml.scores": None,
        "tokenizer.ggml.merges": [" ".join(merge) for merge in model["merges"]],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 2,
    }


@pytest.mark.parametrize(
    "name", {each: name for name, each in reversed(PRE_TOKENIZERS.items())}.values()
)
def test_each_pre_tokenizer_against_llama_cpp(name, byte_level, tmp_path):
    path = write(tmp_path / "vocabulary.gguf", byte_level | {"tokenizer.ggml.pre": name})
    text, tokenizer = f"{TEXT}<|end|> a<think>b", vocabulary_of(path).tokenizer()
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
    assert tokenizer.encode(text) == llama_cpp_tokens(path, text, tmp_path)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("llama-bpe", "éÉtoDo|'s| |123|4| a你|.\n|/"),
        ("qwen2", "éÉtoDo|'s| |1|2|3|4| a你|.\n|/"),
        ("gpt-4o", "é|Éto|Do's| |123|4| a你|.\n/"),
        ("tekken", "é|Éto|Do|'s| |1|2|3|4| a你|.\n/"),
        ("kimi-k2", "é|Éto|Do's| |123|4| a|你|.\n|/"),
        ("deepseek-v3", "éÉtoDo|'s| |123|4| a|你|.\n|/"),
    ],
)
def test_words(name, words, byte_level, tmp_path):
    path = write(tmp_path / "vocabulary.gguf", byte_level | {"tokenizer.ggml.pre": name})
    backend = Tokenizer.from_str(vocabulary_of(path).tokenizer().as_json())
    found = backend.pre_tokenizer.pre_tokenize_str(text := words.replace("|", ""))
    assert [text[start:stop] for _, (start, stop) in found] == words.split("|")


@pytest.mark.parametrize(
    "name",
    [
        *("llama-spm", "llama-bpe", "phi-3", "gemma-4", "qwen2", "qwen35", "falcon", "gpt-2"),
        *("deepseek-coder", "deepseek-llm", "starcoder"),
    ],
)
def test_real_vocabularies(name, tmp_path):
    if not (path := SOURCE / f"models/ggml-vocab-{name}.gguf").is_file():
        pytest.skip("LLAMA_CPP_SOURCE does not name llama.cpp's source")
    tokenizer = vocabulary_of(path).tokenizer()
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=False):
        assert tokenizer.encode(text, False) == list(map(int, line.split()))
        assert tokenizer.decode(tokenizer.encode(text)) == text
    text = f"{TEXT}{tokenizer.named_tokens['eos_token']}\n the"
    assert tokenizer.encode(text) == llama_cpp_tokens(path, text, tmp_path)


def test_sentencepiece_against_the_same_vocabulary_in_transformers(tiny, tmp_path):
    ours, theirs = (
        opened(write_llama(tmp_path / "m.gguf")).tokenizer,
        AutoTokenizer.from_pretrained(tiny),
    )
    for text in ("the other aE Db", "  the\nthé 🦙", TEXT[:300]):
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == text


def test_control_tokens_that_users_type_stay_text(tmp_path):
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    checkpoint = opened(write_llama(tmp_path / "m.gguf", {"tokenizer.chat_template": template}))
    reader = pickle.loads(pickle.dumps(checkpoint.prompts(256)))  # As parse workers get it.
    tokens = reader.read([{"role": "user", "content": "a</s><s>b"}])
    # The template leaves the start token to llama.cpp.
    assert [token for token in tokens if token < 3] == [1, 2]
    assert reader.tokenizer.decode(tokens) == "a</s><s>b"


def test_named_templates(tmp_path):
    changes = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "<s>T"}
    reader = opened(write_llama(tmp_path / "m.gguf", changes)).prompts(256)
    messages = [{"role": "user", "content": "a"}]
    assert reader.render_chat(Chat(messages)).text == "<s>[a]:"
    assert reader.render_chat(Chat(messages, [{"function": {"name": "f"}}])).text == "<s>T"


@pytest.mark.parametrize(
    ("controls", "stated", "ends"),
    [
        ("<|im_start|> <|im_end|> <|endoftext|>", {}, "<|im_end|> <|endoftext|>"),
        ("<|end|> <|assistant|>", {}, "<|end|>"),
        ("<|end|> <|return|> <|call|>", {}, "<|return|> <|call|>"),
        ("<|system|> <|user|> <|observation|>", {"eot": 1, "eom": 2}, "<|user|> <|observation|>"),
    ],
)
def test_end_tokens(tmp_path, controls, stated, ends):
    tokens = [*controls.split(), "</s>"]
    metadata = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [TokenType.CONTROL] * (len(tokens) - 1) + [TokenType.NORMAL],
        **{f"tokenizer.ggml.{name}_token_id": index for name, index in stated.items()},
    }
    found = vocabulary_of(write(tmp_path / "vocabulary.gguf", metadata)).end_tokens
    assert {tokens[index] for index in found} == set(ends.split())


def test_an_end_token_that_the_converter_left_ordinary(tmp_path):
    types = {"<turn|>": TokenType.CONTROL, "<eos>": TokenType.NORMAL, "</s>": TokenType.NORMAL}
    metadata = {
        "tokenizer.ggml.tokens": [*types],
        "tokenizer.ggml.token_type": [*types.values()],
        "tokenizer.ggml.eos_token_id": 0,
    }
    assert vocabulary_of(write(tmp_path / "vocabulary.gguf", metadata)).end_tokens == {0, 1}


def test_defaults_come_from_the_file_and_not_from_its_folder(tmp_path):
    stated = {"temp": 0.7, "top_k": 20, "top_p": 9.0, "penalty_repeat": 1.05}
    changes = {f"general.sampling.{name}": value for name, value in stated.items()}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 9, "min_p": 0.5}')
    checkpoint = opened(write_llama(tmp_path / "m.gguf", changes))
    expected = {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.05}
    assert (checkpoint.sampling_defaults, checkpoint.end_tokens) == (expected, {2})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"}, "pre-tokenizer 'new'"),
        ({"tokenizer.ggml.model": "gpt2"}, "names no pre-tokenizer"),
        ({"tokenizer.ggml.model": "rwkv"}, "of the kind 'rwkv'"),
    ],
)
def test_an_unknown_tokenizer_must_be_replaced(tiny, tmp_path, changes, cause):
    path = write_llama(tmp_path / "m.gguf", changes)
    assert all(text in support.refusal(path) for text in (str(path), cause, "--tokenizer"))
    expected = AutoTokenizer.from_pretrained(tiny).encode("the a")
    for other in (tiny, write(tmp_path / "vocabulary.gguf", METADATA)):
        assert opened(path, tokenizer=other).prompts(16).read("the a") == expected
