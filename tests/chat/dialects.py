"""Tokenizers with a family's markers, and the public cases and templates where they are present."""

import json
from functools import cache

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from raysharded.tokenization.prompts import PromptFormat, PromptReader
from raysharded.tokenization.tokenizer import Tokenizer
from tests.support import CHECKPOINTS

PUBLIC = CHECKPOINTS.parent / "tool-calls"
"""CanIToolCall's cases, and model makers' templates. They are not part of this repository."""
END = "<eos>"
_LETTERS = bytes_to_unicode()


def byte_tokenizer(markers=(), special=(), pieces=()):
    """Token `n` is byte `n`, up to 255. `markers` and `special` are added tokens, and so is `END`.

    `pieces` are further tokens, as bytes, which `encode` never chooses.
    """
    words = [bytes([byte]) for byte in range(256)] + [p for p in pieces if len(p) > 1]
    vocabulary = {piece_name(word): index for index, word in enumerate(dict.fromkeys(words))}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END, *special])
    backend.add_tokens([tokenizers.AddedToken(m, normalized=False) for m in markers])
    return Tokenizer(backend, {"bos_token": "", "eos_token": END})


def piece_name(word):
    return "".join(_LETTERS[byte] for byte in word)


def reader_of(tokenizer, template, model_type="", ends=()):
    end_tokens = frozenset(tokenizer.added_tokens[text] for text in (END, *ends))
    own = PromptFormat({"default": template} if template else {})
    return PromptReader(tokenizer, tokenizer.size, 2**17, end_tokens, own, model_type=model_type)


@cache
def _public(name):
    if not PUBLIC.is_dir():
        pytest.skip("The public tool-call cases are absent.")
    return (PUBLIC / name).read_text()


def public_template(name):
    """Such as `qwen3` or `gpt-oss`."""
    return _public(f"templates/{name}.jinja")


def public_family(family):
    """Its `markers`, and each model's `stop_tokens`."""
    return json.loads(_public("families.json"))[family]


def public_cases(family):
    """With OpenAI's definitions as their `tools`."""
    tools = json.loads(_public("tools.json"))
    cases = map(json.loads, _public(f"cases/{family}.jsonl").strip().split("\n"))
    return [case | {"tools": [tools[key] for key in case["tools"]]} for case in cases]
