"""Answers of `/v1/completions`."""

from __future__ import annotations

import codecs
from collections.abc import Iterator, Sequence

from raysharded.chat.messages import Json
from raysharded.engine.output import Output
from raysharded.protocol import Logprob
from raysharded.serving.apis.choices import ChoicesExchange, spell
from raysharded.serving.apis.exchange import Pieces, Usage
from raysharded.serving.parsing import completions
from raysharded.serving.request_context import RequestContext
from raysharded.tokenization.tokenizer import Tokenizer


class Completion(ChoicesExchange[completions.ParsedCompletion]):
    parse = completions.parse
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, parsed: completions.ParsedCompletion, request_context: RequestContext
    ) -> None:
        super().__init__(parsed, request_context)
        self._echoes, self._alternatives = parsed.echoes, parsed.sampling.logprobs
        self._scores: list[Output] = []
        self._begun: dict[int, _Offsets] = {}

    async def start(self) -> None:
        """Scoring comes first, and leaves the prompts in the prefix cache for the answers."""
        parsed = self._parsed
        if self._echoes and self._alternatives is not None:
            self._scores = await self._request_context.score(parsed)
        if parsed.silent:
            self._request_context.leave_preparing()
            self._unasked = [Output("", [], "length")] * len(parsed.prompts) * parsed.n
        else:
            await super().start()

    def usage(self) -> Usage:
        return super().usage()._replace(cached_tokens=0) if self._scores else super().usage()

    def _tabulated(self, pieces: Pieces) -> int:
        new = (index for index, _ in pieces if self._scores and index not in self._begun)
        echoed = sum(len(self._parsed.prompts[index // self._parsed.n]) for index in new)
        return echoed + super()._tabulated(pieces)

    def _chunk_choices(self, index: int, piece: Output) -> Iterator[Json]:
        choice = self._whole_choice(index, piece)
        if choice["text"] or choice["logprobs"] or choice["finish_reason"]:
            yield choice

    def _whole_choice(self, index: int, output: Output) -> Json:
        echo, tokens, offsets = "", output.token_ids, []
        logprobs: list[Logprob | None] = list(output.logprobs or ())
        if index not in self._begun:
            self._begun[index] = _Offsets(self._prompts.tokenizer)
            if self._echoes:
                echo = self._echoes[index // self._parsed.n]
            if self._scores:
                prompt = self._parsed.prompts[index // self._parsed.n].tolist()
                offsets = self._begun[index].in_prompt(prompt, echo)
                tokens = prompt + tokens
                logprobs = [
                    None,
                    *(self._scores[index // self._parsed.n].logprobs or ()),
                    *logprobs,
                ]
        table = None
        if self._alternatives is not None:
            offsets += self._begun[index].in_answer(output.token_ids)
            table = self._table(tokens, logprobs) | {"text_offset": offsets}
        return {
            "index": index,
            "text": echo + output.text,
            "logprobs": table,
            "finish_reason": output.finish_reason,
        }

    def _table(self, tokens: list[int], logprobs: Sequence[Logprob | None]) -> Json:
        tokenizer = self._prompts.tokenizer

        def top(token: int, entry: Logprob) -> dict[str, float]:
            spelled: dict[str, float] = {}
            # Of two tokens that read alike, the likelier stays.
            for alternative, value in (*entry.top.items(), (token, entry.logprob)):
                spelled.setdefault(spell(tokenizer, alternative), value)
            return spelled

        return {
            "tokens": [spell(tokenizer, token) for token in tokens],
            "token_logprobs": [entry and entry.logprob for entry in logprobs],
            "top_logprobs": [
                entry and top(token, entry) for token, entry in zip(tokens, logprobs, strict=True)
            ],
        }


class _Offsets:
    """Where in a choice's text each token begins."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer, self._position = tokenizer, 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def in_prompt(self, tokens: list[int], text: str) -> list[int]:
        """The tokenizer may have added a start token or a space that the text does not have."""
        offsets = []
        for token in tokens:
            offsets.append(self._position)
            piece = self._text(token)
            fitting = (p for p in (piece, piece[1:]) if text.startswith(p, self._position))
            self._position += len(next(fitting, ""))
        self._position = len(text)
        return offsets

    def in_answer(self, tokens: list[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._position)
            if self._tokenizer and token not in self._tokenizer.special_tokens:
                self._position += len(self._text(token))
        return offsets

    def _text(self, token: int) -> str:
        return (
            self._characters.decode(self._tokenizer.token_bytes(token)) if self._tokenizer else ""
        )
