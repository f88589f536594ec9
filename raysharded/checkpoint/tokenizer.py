"""The checkpoint's tokenizer and chat template."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from raysharded.checkpoint.locate import check_file, read_json
from raysharded.checkpoint.model_config import transformers_config
from raysharded.errors import InputError, summary

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_SENTENCEPIECE_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def _load(folder: Path, config: dict[str, Any], stated: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer, LlamaTokenizer

    kind, converted = str(stated.get("tokenizer_class")), (folder / "tokenizer.json").is_file()
    sentencepiece_only = not converted and (folder / "tokenizer.model").is_file()
    # The first LLaMA folders leave their special tokens empty, and say nothing of a start token.
    spelled = {name: stated.get(name) for name in _SENTENCEPIECE_TOKENS}
    spelled = {name: v.get("content") if isinstance(v, dict) else v for name, v in spelled.items()}
    early = kind == "LLaMATokenizer" or (
        kind.startswith("LlamaTokenizer") and "" in spelled.values()
    )
    if not early and not sentencepiece_only:
        known = transformers_config(config)
        return AutoTokenizer.from_pretrained(folder, config=known, trust_remote_code=False)
    tokens: dict[str, Any] = {n: t for n, t in _SENTENCEPIECE_TOKENS.items() if not spelled[n]}
    start = stated.get("add_bos_token", True)
    return LlamaTokenizer.from_pretrained(folder, add_bos_token=start, **tokens)


class Tokenizer:
    """May be used from several threads."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        added = inner.added_tokens_decoder.items()
        self.special_tokens = frozenset(index for index, token in added if token.special)
        self.added_tokens: dict[str, int] = {token.content: index for index, token in added}
        self._bytes: dict[int, bytes] = {}
        self.start_token: int | None = inner.bos_token_id
        self.end_token: int | None = inner.eos_token_id
        self.has_chat_template = bool(inner.chat_template)
        self.size = len(inner)
        self.longest_token = max(map(len, inner.get_vocab()))
        # The first call may reset stored padding and truncation, which must not race another.
        self._anchor = self.encode("a", special_tokens=False)

    @classmethod
    def open(cls, folder: Path, config: dict[str, Any]) -> Tokenizer:
        for name in _VOCABULARY_FILES:
            check_file(folder / name)
        path = folder / "tokenizer_config.json"
        stated = read_json(path) if path.is_file() else {}
        try:
            return cls(_load(folder, config, stated))
        except Exception as error:
            raise InputError(f"Cannot read the tokenizer in {folder}: {summary(error)}") from None

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The prompt is not valid Unicode at index {error.start}.") from None
        return self._inner.encode(text, add_special_tokens=special_tokens, verbose=False)

    def decode(self, tokens: list[int], shown: frozenset[int] = frozenset()) -> str:
        """Of the special tokens, only those in `shown` are spelled out."""
        hidden = self.special_tokens
        kept = [token for token in tokens if token not in hidden or token in shown]
        return self._inner.decode(kept, clean_up_tokenization_spaces=False)

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for, which may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def _find_bytes(self, token: int) -> bytes:
        # Decoded alone, a token might lose its leading space.
        both = self.decode([*self._anchor, token], self.special_tokens)
        text = both.removeprefix(self.decode(self._anchor))
        if "\N{REPLACEMENT CHARACTER}" in text:
            piece, alphabet = self.piece(token), _byte_alphabet()
            if match := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(match[1])
            if all(letter in alphabet for letter in piece):
                return bytes(alphabet[letter] for letter in piece)
        return text.encode()

    def piece(self, token: int) -> str:
        """As the vocabulary writes it."""
        return self._inner.convert_ids_to_tokens(token) or ""

    def as_json(self) -> str:
        return self._inner.backend_tokenizer.to_str()

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        today: datetime | None = None,
    ) -> str:
        """The conversation as text, special tokens included. `variables` go to the template."""
        if not self.has_chat_template:
            raise InputError("This model has no chat template. Give it a raw prompt instead.")
        apply, variables = self._inner.apply_chat_template, variables or {}
        # Among the function's own arguments is the template itself, which is code.
        for name in variables.keys() & inspect.signature(apply).parameters.keys():
            raise InputError(f"{name} is not a variable that a chat template can be given.")
        try:
            template = self._inner.get_chat_template(tools=tools)
            if today:
                template = _CLOCK.sub(lambda call: repr(today.strftime(call[2])), template)
            return apply(
                messages,
                chat_template=template,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **variables,
            )
        except Exception as error:
            raise InputError(f"The model's chat template failed: {summary(error)}") from None


@cache
def _byte_alphabet() -> dict[str, int]:
    """The letters in which byte-level vocabularies write bytes."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}
