"""The tokenizer, chat templates and end tokens in a GGUF file's metadata."""

from __future__ import annotations

import re
from functools import cached_property

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from raysharded.checkpoint.gguf.header import Header
from raysharded.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from raysharded.errors import InputError
from raysharded.tokenization.tokenizer import Tokenizer

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_LONGEST_PIECE = 512  # SentencePiece's own limit.
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file keeps only the first of a model's end tokens, so llama.cpp knows the others by name.
_END_NAMES = {
    *("</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<EOT>", "[e~["),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "[EOT]", "[EOS]"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "<end_of_utterance>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
}


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._model = header.get(f"{_KEY}model", str, "none")
        self._tokens = header.get_list(f"{_KEY}tokens", str)
        self._types = self._per_token("token_type", int) or [TokenType.NORMAL] * len(self._tokens)

    def tokenizer(self) -> Tokenizer | None:
        if self._model in ("none", "no_vocab"):
            return None
        if not self._tokens:
            raise self._unusable("has no tokens")
        if self._model == "gpt2":
            backend = self._byte_level()
        elif self._model in ("llama", "gemma4"):
            backend = self._sentencepiece()
        else:
            raise self._unusable(f"is of the kind {self._model!r:.40}, which is not supported")
        backend.add_tokens(self._added_tokens())
        if (start := self._start) is not None:
            token = {"id": "start", "ids": [start], "tokens": [self._pieces[start]]}
            backend.post_processor = processors.TemplateProcessing("start $A", None, [token])
        ids = {name: self._id(key) for name, key in _NAMED.items()}
        named = {name: self._pieces[index] for name, index in ids.items() if index is not None}
        return Tokenizer(backend, named)

    def chat_templates(self) -> dict[str, str]:
        """By name, as `default` and `tool_use`."""
        names = self._header.get_list("tokenizer.chat_templates", str)
        keys = {"default": _TEMPLATE} | {name: f"{_TEMPLATE}.{name}" for name in names}
        sources = {name: self._header.get(key, str, "") for name, key in keys.items()}
        return {name: self._with_start(source) for name, source in sources.items() if source}

    def _with_start(self, template: str) -> str:
        """llama.cpp starts a chat with the token itself, so some files' templates leave it out."""
        start = self._start
        if start is None or "bos_token" in template or self._tokens[start] in template:
            return template
        return "{{ bos_token }}" + template

    @cached_property
    def end_tokens(self) -> set[int]:
        # Whatever their types: many files of Gemma 4 have `<eos>` as an ordinary token.
        found = {text: index for index, text in enumerate(self._tokens) if text in _END_NAMES}
        if found.keys() & {"<|return|>", "<|flush|>"}:  # It ends a message there, not the turn.
            found.pop("<|end|>", None)
        if "</s>" in found and self._types[found["</s>"]] not in _SPECIAL:
            del found["</s>"]  # Qwen and Gemma have it for HTML.
        stated = (index for index in map(self._id, _END_KEYS) if index is not None)
        return {*found.values(), *stated}

    def _byte_level(self) -> tokenizers.Tokenizer:
        if (pre := self._pre_tokenizer) is None:
            name = self._header.get(f"{_KEY}pre", str, "default")
            unknown = f"has the pre-tokenizer {name!r:.40}, which is not supported"
            raise self._unusable("names no pre-tokenizer" if name == "default" else unknown)
        model = models.BPE(self._ids, self._stored_merges(), ignore_merges=pre.ignore_merges)
        backend = tokenizers.Tokenizer(model)
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        backend.decoder = decoders.ByteLevel()
        return backend

    def _sentencepiece(self) -> tokenizers.Tokenizer:
        by_score = self._model == "llama"
        merges = self._merges_by_score() if by_score else self._stored_merges()
        unknown = self._id("unknown")
        unk_token = None if unknown is None else self._pieces[unknown]
        model = models.BPE(self._ids, merges, unk_token=unk_token, byte_fallback=True)
        backend = tokenizers.Tokenizer(model)
        encode: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
        decode = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if by_score and self._header.get(f"{_KEY}add_space_prefix", bool, True):
            encode.append(normalizers.Prepend(_SPACE))
            decode.append(decoders.Strip(" ", left=1))
        backend.normalizer = normalizers.Sequence(encode)
        backend.decoder = decoders.Sequence(decode)
        return backend

    def _stored_merges(self) -> list[tuple[str, str]]:
        if not (listed := self._header.get_list(f"{_KEY}merges", str)):
            raise self._unusable("has no merges")
        ids, merges = self._ids, []
        for merge in dict.fromkeys(listed):
            left, _, right = merge.partition(" ")
            if left in ids and right in ids and left + right in ids:
                merges.append((left, right))
        return merges

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the piece with the highest score."""
        scores = self._per_token("scores", float, int)
        if len(set(scores)) < 2:  # Converted from tokenizer.json, whose ids are in that order.
            scores = [-index for index in range(len(self._tokens))]
        ids, ranked = self._ids, list[tuple[float, int, str]]()
        for piece, index in ids.items():
            if self._types[index] == TokenType.NORMAL and len(piece) <= _LONGEST_PIECE:
                cuts = (c for c in range(1, len(piece)) if piece[:c] in ids and piece[c:] in ids)
                # Runs of spaces all have one score, and grow from the left.
                ranked += ((-scores[index], -cut, piece) for cut in cuts)
        return [(piece[:-cut], piece[-cut:]) for _, cut, piece in sorted(ranked)]

    def _added_tokens(self) -> list[AddedToken]:
        """Those that are found in the text before it is split."""
        controls = {*self.end_tokens, self._start}
        # Phi-3 was trained without the whitespace that its template puts after them.
        is_phi3 = re.search("phi-?3", self._header.get("general.name", str, "").lower())
        added = []
        for index, (piece, kind) in enumerate(zip(self._pieces, self._types, strict=False)):
            special = kind in _SPECIAL or index in controls
            if special or kind == TokenType.USER_DEFINED:
                rstrip = bool(is_phi3) and piece not in ("<unk>", "<s>", "<|endoftext|>")
                added.append(AddedToken(piece, special=special, normalized=False, rstrip=rstrip))
        return added

    @cached_property
    def _pieces(self) -> list[str]:
        """All different, and without those that only pad the list to the embedding's rows."""
        used = (i for i, kind in enumerate(self._types) if kind != TokenType.UNUSED)
        named = (self._id(key) or 0 for key in (*_NAMED.values(), *_END_KEYS))
        pieces: dict[str, None] = {}
        for index, text in enumerate(self._tokens[: max(*used, *named) + 1]):
            while not text or text in pieces:
                text += f"[EMPTY_{index}]"
            pieces[text] = None
        return list(pieces)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {piece: index for index, piece in enumerate(self._pieces)}

    @property
    def _pre_tokenizer(self) -> PreTokenizer | None:
        return PRE_TOKENIZERS.get(self._header.get(f"{_KEY}pre", str, "default"))

    @cached_property
    def _start(self) -> int | None:
        """The token that a text begins with."""
        usual = self._model == "llama" or bool((pre := self._pre_tokenizer) and pre.add_bos)
        # The first Gemma 4 files wrongly say that they have none.
        added = self._model == "gemma4" or self._header.get(f"{_KEY}add_bos_token", bool, usual)
        return self._id("bos") if added else None

    def _id(self, name: str) -> int | None:
        usual = _SENTENCEPIECE_IDS.get(name, -1) if self._model == "llama" else -1
        stated = self._header.get(f"{_KEY}{name}_token_id", int, usual)
        return next((index for index in (stated, usual) if 0 <= index < len(self._tokens)), None)

    def _per_token(self, name: str, *kinds: type) -> list[float]:
        values: list[float] = self._header.get_list(_KEY + name, *kinds)
        if values and len(values) != len(self._tokens):
            raise self._unusable(f"has {len(self._tokens)} tokens, but {name} for {len(values)}")
        return values

    def _unusable(self, why: str) -> InputError:
        return InputError(
            f"The tokenizer in {self._header.path} {why}. Name the original model's repository "
            "or folder in --tokenizer."
        )
