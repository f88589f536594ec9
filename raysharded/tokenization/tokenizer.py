"""Text to token ids and back, as `tokenizer.json` defines it."""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from itertools import groupby

import tokenizers

from raysharded.errors import InputError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_LAST_WORD = re.compile(r"(?s).*(\s\S+\s*)")
_ID_DIGITS = 8
_LETTERS = 10**7
"""In an escape, numbers from here on are code points and not token ids."""


class Tokenizer:
    """May be used from several threads, and pickled.

    An added token's text is read as that token, unless it went through `escape`.
    """

    def __init__(self, backend: tokenizers.Tokenizer, named_tokens: Mapping[str, str]) -> None:
        """`named_tokens` has the text of `bos_token`, `eos_token` and the like."""
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = False
        _match_before_normalizing(backend)
        self._backend, self.named_tokens = backend, dict(named_tokens)
        self._added = backend.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {t.content: index for index, t in self._added.items()}
        self.special_tokens = frozenset(index for index, t in self._added.items() if t.special)
        self.start_token = self.token_id(named_tokens.get("bos_token"))
        self.end_token = self.token_id(named_tokens.get("eos_token"))
        self.size: int = backend.get_vocab_size()
        self.longest_token = max(map(len, backend.get_vocab()))
        # Of what the file adds around a text, only the start belongs in a prompt.
        probe = backend.encode("a")
        own = [place for place, source in enumerate(probe.sequence_ids) if source is not None]
        self._start: list[int] = probe.ids[: own[0]] if own else []
        self._anchor: list[int] = [probe.ids[place] for place in own]
        self._bytes: dict[int, bytes] = {}
        # Digits pass unchanged through a template's filters, and nobody can guess these.
        self._mark = f"{secrets.randbelow(10**24):024}"
        self._escape = re.compile(rf"{self._mark}(\d{{{_ID_DIGITS}}})")

    def token_id(self, piece: str | None) -> int | None:
        return self._backend.token_to_id(piece) if piece else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        [ids] = self.encode_batch([text])
        return self.with_start(ids) if add_special_tokens else ids

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Without a start token."""
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except (TypeError, UnicodeError):
            raise InputError("The text is not valid Unicode.") from None
        return [
            self._encode_escaped(text) if self._mark in text else encoding.ids
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def encode_sequels(self, pairs: Sequence[tuple[str, str]]) -> list[list[int]]:
        """Of each pair's second text, as a model would write it after the first's own tokens."""
        # Tokens do not reach across words, so the last one stands for all that came before.
        tails = [found[1] if (found := _LAST_WORD.match(first)) else first for first, _ in pairs]
        distinct = list({*tails, "\n"})
        alone = dict(zip(distinct, self.encode_batch(distinct), strict=True))
        joined = self.encode_batch([t + text for t, (_, text) in zip(tails, pairs, strict=True)])
        sequels = []
        for tail, (_, text), ids in zip(tails, pairs, joined, strict=True):
            before = alone[tail]
            if ids[: len(before)] != before:
                # A token spans the two. The line break keeps a tokenizer from adding a space.
                before, ids = alone["\n"], self.encode(f"\n{text}", False)
            fits = ids[: len(before)] == before
            sequels.append(ids[len(before) :] if fits else self.encode(text, False))
        return sequels

    def with_start(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def escape(self, text: str, tokens: frozenset[int]) -> str:
        """Hide those added tokens from templates, and have them encoded as ordinary text."""
        return self._pattern(tokens).sub(lambda match: self._alias(match[0]), text)

    def escape_first_letter(self, text: str) -> str:
        """No added token is then read across it."""
        return f"{self._mark}{_LETTERS + ord(text[0])}{text[1:]}"

    def unescape(self, text: str) -> str:
        return self._escape.sub(lambda match: self._literal(match[1]), text)

    def _literal(self, digits: str) -> str:
        number = int(digits)
        return self.piece(number) if number < _LETTERS else chr(number - _LETTERS)

    def find(self, text: str, tokens: frozenset[int]) -> frozenset[int]:
        """Which of those added tokens the text holds."""
        return frozenset(map(self.added_tokens.__getitem__, self._pattern(tokens).findall(text)))

    def _alias(self, content: str) -> str:
        return f"{self._mark}{self.added_tokens[content]:0{_ID_DIGITS}}"

    @lru_cache(maxsize=64)  # noqa: B019
    def _pattern(self, tokens: frozenset[int]) -> re.Pattern[str]:
        return _any_of(self._added[token].content for token in tokens)

    def _encode_escaped(self, escaped: str) -> list[int]:
        """In one call, so that the text around each token is split as it is without escapes.

        The roles are swapped for that: real tokens go by their aliases, and escaped ones by their
        own text, which the twin does not know.
        """
        parts = self._escape.split(escaped)
        parts[1::2] = map(self._literal, parts[1::2])
        text = "".join(parts)
        is_literal = b"".join(bytes([index % 2]) * len(part) for index, part in enumerate(parts))

        found = self._backend.encode(text, add_special_tokens=False)
        swapped, literal_ids, done = list[str](), set[int](), 0
        for token, (start, stop) in zip(found.ids, found.offsets, strict=True):
            if token in self._added and 1 in is_literal[start:stop]:
                literal_ids.add(token)
            elif token in self._added and start >= done:
                content = self._added[token].content
                swapped += text[done:start], text[start:stop].replace(content, self._alias(content))
                done = stop
        twin, real_ids = self._twin
        # Some vocabularies also build a special token from plain text.
        respelled = {token: self._by_letter(token) for token in literal_ids}
        ids: list[int] = []
        for token in twin.encode("".join([*swapped, text[done:]])).ids:
            ids += [real_ids[token]] if token in real_ids else respelled.get(token, [token])
        return ids

    def _by_letter(self, token: int) -> list[int]:
        tokenize = self._backend.model.tokenize
        return [each.id for letter in self.piece(token) for each in tokenize(letter)]

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The same tokenizer with every added token under its alias, and their real ids."""
        twin = tokenizers.Tokenizer(self._backend.model)
        twin.normalizer, twin.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        aliases = [
            tokenizers.AddedToken(
                self._alias(token.content),
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token in self._added.values()
        ]
        twin.add_tokens(aliases)
        added = twin.get_added_tokens_decoder().items()
        return twin, {index: int(alias.content[-_ID_DIGITS:]) for index, alias in added}

    def decode(self, tokens: Iterable[int], shown: Collection[int] = frozenset()) -> str:
        """Of the special tokens, only those in `shown` are spelled out."""
        hidden = self.special_tokens
        kept = [token for token in tokens if token not in hidden or token in shown]
        return self._backend.decode(kept, skip_special_tokens=False)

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
        added = self._added.get(token)
        return added.content if added else self._backend.id_to_token(token) or ""

    def as_json(self) -> str:
        return self._backend.to_str()


def _match_before_normalizing(backend: tokenizers.Tokenizer) -> None:
    """Early Llama files look for `</s>` only with the space that their normalizer puts first, so
    the one that a template writes after a message would be spelled out."""
    for token in backend.get_added_tokens_decoder().values():
        normalizer = backend.normalizer if token.special and token.normalized else None
        if normalizer and normalizer.normalize_str(token.content) != token.content:
            strips = {"lstrip": token.lstrip, "rstrip": token.rstrip}
            backend.add_special_tokens(
                [tokenizers.AddedToken(token.content, normalized=False, **strips)]
            )


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """The longest match. Grouped by their beginnings, since there may be thousands to try."""
    groups = groupby(sorted(texts, reverse=True), key=lambda text: text[:3])
    branches = (
        f"{re.escape(head)}(?:{'|'.join(re.escape(text[3:]) for text in group)})"
        for head, group in groups
    )
    return re.compile("|".join(branches) or "(?!)")


@cache
def _byte_alphabet() -> dict[str, int]:
    """The letters in which byte-level vocabularies write bytes."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {
        chr(0x100 + place): byte for place, byte in enumerate(others)
    }
