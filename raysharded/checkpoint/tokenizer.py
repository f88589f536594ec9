"""The checkpoint's tokenizer and chat template."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any

from raysharded.checkpoint.locate import read_json
from raysharded.checkpoint.model_config import transformers_config
from raysharded.errors import InputError, summary

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    """May be used from several threads."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._encoding = threading.Lock()
        self.end_token: int | None = inner.eos_token_id
        self.longest_token = max(map(len, inner.get_vocab()))
        # The first call may reset stored padding and truncation, which must not race a decode.
        self._anchor = self.encode("a", special_tokens=False)

    @classmethod
    def open(cls, folder: Path) -> Tokenizer | None:
        if not any((folder / name).is_file() for name in _VOCABULARY_FILES):
            return None
        from transformers import AutoTokenizer

        config = transformers_config(read_json(folder / "config.json"))
        try:
            return cls(
                AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
            )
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
        if not self._inner.chat_template:
            raise InputError("This model has no chat template. Use --prompt for raw text.")
        try:
            return self._inner.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:
            raise InputError(f"The model's chat template failed: {summary(error)}") from None
