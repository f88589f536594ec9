"""Early LLaMA folders, which have only a SentencePiece file, against SentencePiece itself."""

import io
import json
import shutil

import pytest
import sentencepiece
from transformers import LlamaTokenizer

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import LoadOptions
from tests import support

TEXTS = [
    "the theme of the other hat",
    "Hat\n\n### Response:\n",
    "中文 🙂  two spaces",
    "trailing ",
]
EMPTY = {"bos_token": "", "eos_token": "", "unk_token": ""}


@pytest.fixture(scope="module")
def pieces():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the theme of the other hat is that", "Response of spaces"] * 20),
        model_writer=model,
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


@pytest.mark.parametrize(
    "stated",
    [
        {"tokenizer_class": "LLaMATokenizer", "model_max_length": 10**30} | EMPTY,
        {"tokenizer_class": "LlamaTokenizer"} | EMPTY,
        {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>"},
        {"tokenizer_class": "LlamaTokenizer"}
        | {name: {"__type": "AddedToken", "content": ""} for name in EMPTY},
        None,
    ],
    ids=range(5),
)
@pytest.mark.parametrize("converted", [False, True])
def test_early_folders(tiny, tmp_path, pieces, stated, converted):
    shutil.copy(tiny / "config.json", tmp_path)
    support.edit_json(tmp_path / "config.json", bos_token_id=0, eos_token_id=1, pad_token_id=-1)
    (tmp_path / "tokenizer.model").write_bytes(pieces)
    if converted:
        LlamaTokenizer.from_pretrained(tmp_path, add_bos_token=True).save_pretrained(tmp_path)
    if stated:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(stated))
        (tmp_path / "special_tokens_map.json").write_text("{}")
    checkpoint = Checkpoint(LoadOptions(model=tmp_path), "none")
    reference = sentencepiece.SentencePieceProcessor(model_proto=pieces)
    for text in TEXTS:
        tokens = checkpoint.tokenizer.encode(text)
        assert tokens == reference.encode(text, add_bos=True)
        assert checkpoint.tokenizer.decode([*tokens, 2]) == text
    assert checkpoint.end_tokens == {2}


def test_a_tokenizer_from_elsewhere(tiny, tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny / name, tmp_path)
    with support.load_in_process(tmp_path) as model, pytest.raises(ValueError, match="--tokenizer"):
        model.generate(["the"])
    with support.load_in_process(tmp_path, tokenizer=tiny) as model:
        assert model.logits("the").equal(model.logits([1, support.VOCABULARY["▁the"]]))
    assert "has no tokenizer.json" in support.refusal(tiny, tokenizer=tmp_path)


def test_a_start_token_that_is_listed_as_an_end_on_purpose(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    support.edit_json(folder / "generation_config.json", eos_token_id=[2, 1])
    assert Checkpoint(LoadOptions(model=folder), "none").end_tokens == {1, 2}
