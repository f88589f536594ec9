"""Ids against the `tokenizers` library reading the same file."""

import json

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
from transformers import AutoTokenizer

from tests import support
from tests.tokenization import vocabularies
from tests.tokenization.vocabularies import checkpoint, save_vocabulary, varied_texts


def assert_same_ids(folder, count=3000):
    file = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ours = checkpoint(folder).tokenizer
    added = [token.content for token in file.get_added_tokens_decoder().values()]
    for text in varied_texts(count, added[-8:]):
        assert ours.encode(text, False) == file.encode(text, add_special_tokens=False).ids, text
    for text in varied_texts(100):
        assert ours.encode(text) == file.encode(text).ids, text


def test_smollm2(smollm):
    assert_same_ids(checkpoint(smollm).source.folder)


@pytest.mark.parametrize("kind", ["prepending", "metaspace"])
def test_a_sentencepiece_vocabulary(tmp_path, kind):
    save_vocabulary(tmp_path, kind)
    support.edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    assert_same_ids(tmp_path)


@pytest.mark.parametrize(
    ("kind", "family", "named"),
    [
        ("metaspace", "qwen2", "Qwen2Tokenizer"),
        ("byte level", "llama", "LlamaTokenizerFast"),
        ("prepending", "llama", "GPT2Tokenizer"),
    ],
)
def test_the_file_wins_over_the_name_of_its_class(tmp_path, kind, family, named):
    save_vocabulary(tmp_path, kind)
    support.edit_json(tmp_path / "config.json", model_type=family)
    support.edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=named)
    assert_same_ids(tmp_path, 200)


def test_stored_padding_and_truncation_are_not_applied(tmp_path):
    inner = save_vocabulary(tmp_path, "byte level")
    expected = inner.encode("the theme of the hat").ids
    inner.enable_truncation(2)
    inner.enable_padding(length=64)
    inner.save(str(tmp_path / "tokenizer.json"))
    assert checkpoint(tmp_path).tokenizer.encode("the theme of the hat") == expected


@pytest.mark.parametrize(
    ("family", "mended"), [("mistral", True), ("ministral", True), ("llama", False)]
)
def test_mistrals_faulty_pattern_is_mended(tmp_path, family, mended):
    pieces = [*pre_tokenizers.ByteLevel.alphabet(), "'T", *(f"w{n}" for n in range(100_000))]
    inner = Tokenizer(models.BPE(dict(zip(pieces, range(10**6), strict=False)), [("'", "T")]))
    faulty = pre_tokenizers.Split(Regex(r"(?i:'s|'t)|\p{L}+|\s+|\S"), "isolated")
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [faulty, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    inner.save(str(tmp_path / "tokenizer.json"))
    support.llama_config(model_type=family, vocab_size=len(pieces)).save_pretrained(tmp_path)
    support.edit_json(tmp_path / "config.json", transformers_version="4.50.0", head_dim=16)
    text = "'The' 12 a/b'''T"
    fixed = AutoTokenizer.from_pretrained(tmp_path, fix_mistral_regex=True).encode(text)
    assert (fixed != inner.encode(text).ids) == mended
    assert checkpoint(tmp_path).tokenizer.encode(text) == fixed


@pytest.mark.parametrize("added", ["<s> $A", "<s> $A </s>", "$A </s>", "$A"])
def test_start_and_end_tokens_stand_where_they_belong(tiny, tmp_path, added):
    folder = vocabularies.copy_small_files(tiny, tmp_path / "model")
    inner = Tokenizer.from_file(str(folder / "tokenizer.json"))
    inner.post_processor = processors.TemplateProcessing(added, None, [("<s>", 1), ("</s>", 2)])
    inner.save(str(folder / "tokenizer.json"))
    tokenizer, the = checkpoint(folder).tokenizer, support.VOCABULARY["▁the"]
    assert tokenizer.encode("the") == [1] * ("<s>" in added) + [the]
    assert tokenizer.encode("<s>the") == [1, the]
    assert tokenizer.encode("the</s>", False) == [the, 2]


def test_tokens_that_only_a_class_would_name_come_from_the_config(tmp_path):
    inner = save_vocabulary(tmp_path, "byte level")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({}))
    support.edit_json(tmp_path / "config.json", eos_token_id=inner.token_to_id("<|pause|>"))
    assert checkpoint(tmp_path).tokenizer.end_token == inner.token_to_id("<|pause|>")
