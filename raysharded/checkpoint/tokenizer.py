"""The checkpoint's tokenizer and chat template."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any

from raysharded.checkpoint.locate import check_file, read_json
from raysharded.checkpoint.model_config import transformers_config
from raysharded.errors import InputError, summary

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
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
        self._encoding = threading.Lock()
        self.start_token: int | None = inner.bos_token_id
        self.end_token: int | None = inner.eos_token_id
        self.has_chat_template = bool(inner.chat_template)
        self.size = len(inner)
        self.longest_token = max(map(len, inner.get_vocab()))
        # The first call may reset stored padding and truncation, which must not race a decode.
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
        with self._encoding:
            return self._inner.encode(text, add_special_tokens=special_tokens, verbose=False)

    def decode(self, tokens: list[int], special_tokens: bool = False) -> str:
        return self._inner.decode(
            tokens, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
        )

    def spell(self, token: int) -> str:
        """One token's text. Decoded alone, it might lose its leading space."""
        both = self.decode([*self._anchor, token], special_tokens=True)
        anchor = self.decode(self._anchor)
        return both[len(anchor) :] if both.startswith(anchor) else self.decode([token], True)

    def render_chat(self, messages: list[dict[str, str]]) -> str:
        """The conversation as text, special tokens included, ready for the model's answer."""
        if not self.has_chat_template:
            raise InputError("This model has no chat template. Use --prompt for raw text.")
        try:
            return self._inner.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:
            raise InputError(f"The model's chat template failed: {summary(error)}") from None
