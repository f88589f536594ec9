"""`raysharded.json`: how an adapter was trained, for which PEFT's files have no place."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from raysharded.checkpoint.locate import read_versioned_json
from raysharded.checkpoint.quantize import Quantization
from raysharded.checkpoint.storage import Storage
from raysharded.config import Method, Template
from raysharded.errors import InputError
from raysharded.tokenization.prompts import PromptFormat

NOTES_FILE = "raysharded.json"

_VERSION = 2


@dataclass(frozen=True)
class Notes:
    template: Template | None = None
    """The form of its instructions."""
    chat_templates: dict[str, str] = field(default_factory=dict)
    """By name, if any example went through one."""
    named_tokens: dict[str, str] = field(default_factory=dict)
    quantize: Method | None = None
    """How dense weights were held. None for weights that were quantized already."""
    group_size: int = 128
    quantize_rest: Literal["int8", "none"] = "none"

    @classmethod
    def of(cls, prompts: PromptFormat, storage: Storage) -> Notes:
        form: dict[str, Any] = {"quantize_rest": "int8" if storage.packs_rest else "none"}
        if quantization := storage.quantization:
            form |= {"quantize": quantization.method, "group_size": quantization.group_size}
        templates, tokens = dict(prompts.chat_templates), dict(prompts.named_tokens)
        return cls(prompts.instructions, templates, tokens, **form)

    @classmethod
    def read(cls, path: Path) -> Notes:
        stored = read_versioned_json(path, _VERSION)
        if stored["version"] == 1:  # It records no form, and NF4 was the default.
            stored["quantize"] = "nf4"
        try:
            return TypeAdapter(cls).validate_python(stored)
        except ValidationError as error:
            problem = error.errors()[0]
            stated = f"{problem['loc'][0]} {problem['input']!r:.40}"
            raise InputError(f"{path} names the {stated}, which is not known.") from None

    def as_json(self) -> dict[str, Any]:
        return {"version": _VERSION, **asdict(self)}

    @property
    def prompt_format(self) -> PromptFormat:
        return PromptFormat(self.chat_templates, self.named_tokens, self.template)

    @property
    def quantization(self) -> Quantization | None:
        if self.quantize is None:
            return None
        return Quantization(self.quantize, self.group_size, self.quantize_rest == "int8")
