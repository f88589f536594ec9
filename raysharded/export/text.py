"""The tokenizer and the chat templates with which an adapter is served."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raysharded.checkpoint.adapter import Adapter
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.locate import read_json
from raysharded.errors import InputError
from raysharded.folders import write_json
from raysharded.models.config import without_code
from raysharded.tokenization.alpaca import alpaca
from raysharded.tokenization.prompts import PromptFormat, PromptReader

# Other converters read these in place of tokenizer.json.
_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_ALPACA = """\
{{- START }}
{%- for message in messages if message.role == "system" %}
{{- message.content + "\\n\\n" }}
{%- endfor %}
{{- PREAMBLE }}
{%- for message in messages %}
{%- if message.role == "user" %}{{ BEFORE + message.content + AFTER }}
{%- elif message.role == "assistant" %}{{ message.content }}
{%- endif %}
{%- endfor %}"""


def adapted_prompts(checkpoint: Checkpoint, adapter: Adapter) -> PromptReader:
    prompts = checkpoint.prompts(checkpoint.spec.context)
    return prompts.adapted(checkpoint.format_of(adapter.prompt_format))


def learned_alpaca(form: PromptFormat) -> bool:
    return form.instructions not in (None, "chat")


def alpaca_prompt(form: PromptFormat, instruction: str) -> str:
    return alpaca(instruction, keep_empty_input=form.instructions == "llmtune")


def chat_templates(prompts: PromptReader) -> Mapping[str, str]:
    """An adapter that learned only Alpaca's prompt gets a template that writes it."""
    if prompts.format.chat_templates or not learned_alpaca(prompts.format):
        return prompts.format.chat_templates
    head, after = alpaca_prompt(prompts.format, "\0").split("\0")
    preamble, separator, before = head.partition("\n\n")
    starts = prompts.tokenizer and prompts.tokenizer.with_start([])
    source = _ALPACA.replace("START", "bos_token" if starts else '""')
    for name, text in {"PREAMBLE": preamble, "BEFORE": separator + before, "AFTER": after}.items():
        source = source.replace(name, json.dumps(text))
    return {"default": source}


def write_templates(folder: Path, templates: Mapping[str, str]) -> None:
    for name, source in templates.items():
        if not name.replace("-", "_").isidentifier():
            raise InputError(f"The chat template's name {name!r:.60} cannot be a file's name.")
        file = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
        (path := folder / f"{file}.jinja").parent.mkdir(exist_ok=True)
        path.write_text(source, encoding="utf-8")


def write_tokenizer(folder: Path, source: Path | None, prompts: PromptReader) -> None:
    """As we read it, under the class that takes tokenizer.json as it is. `source` has the
    original's files."""
    if (tokenizer := prompts.tokenizer) is None:
        return
    stated: dict[str, Any] = {}
    if source:
        for name in (name for name in _VOCABULARY_FILES if (source / name).is_file()):
            shutil.copyfile(source / name, folder / name)
        if (path := source / "tokenizer_config.json").is_file():
            stated = without_code(read_json(path))
    (folder / "tokenizer.json").write_text(text := tokenizer.as_json(), encoding="utf-8")
    # The first LLaMA folders leave their special tokens empty.
    stated = {name: x for name, x in stated.items() if name != "chat_template" and x != ""}
    named = {**tokenizer.named_tokens, **prompts.format.named_tokens}
    stated |= {name: x for name, x in named.items() if tokenizer.token_id(x) is not None}
    stated |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "added_tokens_decoder": {x.pop("id"): x for x in json.loads(text)["added_tokens"]},
    }
    write_json(folder / "tokenizer_config.json", stated)
