"""`/v1/completions`"""

from __future__ import annotations

import codecs
from collections.abc import Iterator, Sequence
from typing import Any

from raysharded.checkpoint.tokenizer import Tokenizer
from raysharded.config import setting_error
from raysharded.engine.grammar import grammar_of
from raysharded.engine.prompts import Prompt
from raysharded.engine.request import Output
from raysharded.runtime import Runtime
from raysharded.serving.protocol.exchange import (
    Exchange,
    GeneratingRequest,
    Json,
    parse_fields,
    spell,
    take_sampling,
)
from raysharded.serving.service import Service, Visit
from raysharded.stage.messages import Logprob

MAX_PROMPTS = 256
MAX_ANSWERS = 1024
MAX_ECHOED = 2**20
_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(GeneratingRequest):
    echo: bool = False
    best_of: int | None = None


class Completion(Exchange):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: bytes, service: Service, runtime: Runtime) -> None:
        fields = parse_fields(body)
        prompts = _as_prompts(fields.pop("prompt", None))
        # With `echo`, that is how a text is scored.
        most = fields.get("max_completion_tokens", fields.get("max_tokens"))
        silent = type(most) is int and most == 0
        if silent:
            fields["max_completion_tokens"] = 1
        sampling, room = take_sampling(fields, _DEFAULT_MAX_TOKENS)
        request = CompletionRequest(**fields)
        if request.best_of not in (None, request.n):
            raise setting_error("best_of", "best_of is not supported, unless it equals n.")
        if len(prompts) * request.n > MAX_ANSWERS:
            raise setting_error("n", f"The number of prompts times n is over {MAX_ANSWERS}.")

        super().__init__(request, sampling, service, runtime)
        self._prompts = [runtime.prompts.read(prompt, 0 if silent else room) for prompt in prompts]
        self._alternatives = sampling.logprobs
        echoed = sum(map(len, self._prompts)) * request.n * (1 + (sampling.logprobs or 0))
        if request.echo and echoed > MAX_ECHOED:
            raise setting_error(
                "echo",
                f"With echo, prompt tokens times n times (1 + logprobs) is over {MAX_ECHOED}.",
            )
        self._echoes = [self._text_of(prompt) for prompt in prompts] if request.echo else None
        self._scores: list[Output] = []
        self._begun: dict[int, _Offsets] = {}
        if silent:
            self._unasked = [Output("", [], "length")] * len(prompts) * request.n
        else:
            rule = request.response_format.rule
            self._ask(rule and grammar_of(rule))

    async def start(self, visit: Visit) -> None:
        """Scoring comes first, and leaves the prompts in the prefix cache for the answers."""
        if self._echoes and self._alternatives is not None:
            scorer, count = self._runtime.scorer, self._alternatives
            visit.start([scorer(prompt, count, self._adapter) for prompt in self._prompts])
            self._scores = await visit.outputs()
        await super().start(visit)

    def _cached_tokens(self) -> int:
        return 0 if self._scores else super()._cached_tokens()

    def _text_of(self, prompt: Prompt) -> str:
        tokenizer = self._runtime.tokenizer
        if isinstance(prompt, str):
            return prompt
        return tokenizer.decode(list(prompt), tokenizer.special_tokens) if tokenizer else ""

    def _chunk_choices(self, index: int, piece: Output) -> Iterator[Json]:
        choice = self._whole_choice(index, piece)
        if choice["text"] or choice["logprobs"] or choice["finish_reason"]:
            yield choice

    def _whole_choice(self, index: int, output: Output) -> Json:
        echo, tokens, offsets = "", output.token_ids, []
        logprobs: list[Logprob | None] = list(output.logprobs or ())
        if index not in self._begun:
            self._begun[index] = _Offsets(self._runtime.tokenizer)
            if self._echoes:
                echo = self._echoes[index // self._n]
            if self._scores:
                prompt = self._prompts[index // self._n]
                offsets = self._begun[index].in_prompt(prompt, echo)
                tokens = prompt + tokens
                logprobs = [None, *(self._scores[index // self._n].logprobs or ()), *logprobs]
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
        tokenizer = self._runtime.tokenizer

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


def _as_prompts(prompt: Any) -> list[Prompt]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if several else [prompt]
    if len(prompts) > MAX_PROMPTS:
        raise setting_error("prompt", f"A request may have at most {MAX_PROMPTS} prompts.")
    for one in prompts:
        if not (isinstance(one, str) or (isinstance(one, list) and set(map(type, one)) <= {int})):
            raise setting_error(
                "prompt", "prompt is required: a string, a list of token ids, or a list of those."
            )
    return prompts
