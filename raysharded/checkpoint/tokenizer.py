"""Read a folder's tokenizer and chat templates."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from raysharded.checkpoint.locate import check_file, read_json
from raysharded.errors import InputError, summary
from raysharded.models.config import transformers_config
from raysharded.text_files import read_text
from raysharded.tokenization.prompts import PromptFormat
from raysharded.tokenization.tokenizer import Tokenizer

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")
_SENTENCEPIECE_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def read_tokenizer(folder: Path, config: dict[str, Any]) -> Tokenizer:
    """`config` is the model's."""
    for name in _VOCABULARY_FILES:
        check_file(folder / name)
    stated = _tokenizer_config(folder)
    try:
        loaded = _load(folder, config, stated)
        backend = loaded.backend_tokenizer
        named = {name: text for name, text in loaded.special_tokens_map.items() if text}
        # Where the files name none, a tokenizer's class would have had its own defaults.
        added = {
            index: token.content for index, token in backend.get_added_tokens_decoder().items()
        }
        for name, usual in _SENTENCEPIECE_TOKENS.items():
            listed = config.get(f"{name}_id")
            if name in named or stated.get(name, "") is None:
                continue
            if usual in added.values():
                named[name] = usual
            elif isinstance(listed, int) and listed in added:
                named[name] = added[listed]
        return Tokenizer(backend, named)
    except Exception as error:
        raise InputError(f"Cannot read the tokenizer in {folder}: {summary(error)}") from None


def read_prompt_format(folder: Path) -> PromptFormat:
    """As transformers reads them: files win over the entries in tokenizer_config.json."""
    stated = _tokenizer_config(folder)
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").is_file():
        files["default"] = default
    # Multimodal models of transformers 4 keep theirs in a file for the processor.
    path = folder / "chat_template.json"
    if not stated.get("chat_template") and path.is_file():
        stated["chat_template"] = read_json(path).get("chat_template")
    else:
        path = folder / "tokenizer_config.json"
    match stated.get("chat_template") or {}:
        case str(source):
            sources = {"default": source}
        case list(listed) if all(isinstance(each, dict) for each in listed):
            sources = {each.get("name"): each.get("template") for each in listed}
        case other:
            sources = other
    if not isinstance(sources, dict) or {type(x) for x in (*sources, *sources.values())} - {str}:
        raise InputError(f"The chat_template in {path} is malformed.")
    sources = {} if default.is_file() else sources
    sources |= {name: read_text(str(path)) for name, path in files.items()}
    older = folder / "special_tokens_map.json"
    if older.is_file() and "added_tokens_decoder" not in stated:
        stated |= read_json(older)
    return PromptFormat({n: text for n, text in sources.items() if text}, _named_tokens(stated))


def _tokenizer_config(folder: Path) -> dict[str, Any]:
    path = folder / "tokenizer_config.json"
    return read_json(path) if path.is_file() else {}


def _named_tokens(stated: dict[str, Any]) -> dict[str, str]:
    texts = {name: stated.get(name) for name in _SENTENCEPIECE_TOKENS}
    texts = {name: t.get("content") if isinstance(t, dict) else t for name, t in texts.items()}
    return {name: text for name, text in texts.items() if text and isinstance(text, str)}


def _load(folder: Path, config: dict[str, Any], stated: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer, LlamaTokenizer, TokenizersBackend

    if (path := folder / "tokenizer.json").is_file():
        # A named class would rebuild the tokenizer by its own idea, whatever the file says.
        # transformers applies the fix only to Mistral's large vocabularies from before version 5.
        tekken = config.get("model_type") in _MISTRAL_TYPES and b'"ByteLevel"' in path.read_bytes()
        return TokenizersBackend.from_pretrained(folder, fix_mistral_regex=tekken)
    if (folder / "tokenizer.model").is_file():
        # The first LLaMA folders leave their special tokens empty, and say nothing of a start.
        tokens: dict[str, Any] = _SENTENCEPIECE_TOKENS | _named_tokens(stated)
        start = stated.get("add_bos_token", True)
        return LlamaTokenizer.from_pretrained(folder, add_bos_token=start, **tokens)
    known = transformers_config(config)
    return AutoTokenizer.from_pretrained(folder, config=known, trust_remote_code=False)
