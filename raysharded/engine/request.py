"""A request's own state: what it asks of each step, and what it makes of the answers."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from functools import cached_property

import numpy as np

from raysharded.config import Sampling
from raysharded.engine.grammar_matcher import GrammarMatcher, OnMasks
from raysharded.engine.mask_pace import MaskPace
from raysharded.engine.matchers import Mask
from raysharded.engine.output import FinishReason, Output
from raysharded.engine.sequence import Sequence
from raysharded.engine.text import Decode, Detokenizer, StopFilter
from raysharded.protocol import POLICY, Logprob, SamplingParams, Score
from raysharded.tokenization.images import PromptImage

Sink = Callable[[Output | Exception], object]


class Request(Sequence):
    """Its callbacks run on the engine's thread and must not block."""

    def __init__(
        self,
        prompt: list[int],
        adapter: int,
        on_error: Callable[[Exception], object],
        images: tuple[PromptImage, ...] = (),
    ) -> None:
        """`adapter` is 0 for the base model."""
        super().__init__(list(prompt), images=images)
        self.adapter = adapter
        self.on_error = on_error

    accept: Callable[..., bool]
    """Takes a step's answer, and tells whether the request is now complete."""

    def confine(self, context: int) -> bool:
        """Keep it within a context that may have shrunk, or tell that it is too late for that."""
        return len(self.tokens) <= context


class LogitsRequest(Request):
    def __init__(
        self,
        prompt: list[int],
        adapter: int,
        on_logits: Callable[[np.ndarray], object],
        on_error: Callable[[Exception], object],
        images: tuple[PromptImage, ...] = (),
    ) -> None:
        super().__init__(prompt, adapter, on_error, images)
        self.reads_prefix_cache, self._on_logits = False, on_logits
        self._chunks: list[np.ndarray] = []

    def accept(self, start: int, logits: np.ndarray) -> bool:
        if start == 0:
            self._chunks.clear()  # A replay starts over.
        self._chunks.append(logits)
        if start + len(logits) < self.prompt_length:
            return False
        self._on_logits(np.concatenate(self._chunks))
        return True


class Scoring(Request):
    """Answers with the prompt's own tokens, all but the first, and their log-probabilities."""

    def __init__(self, prompt: list[int], alternatives: int, adapter: int, sink: Sink) -> None:
        super().__init__(prompt, adapter, sink)
        self.reads_prefix_cache, self._alternatives, self._sink = False, alternatives, sink
        self._logprobs: list[Logprob] = []

    def score(self, sequence: int, start: int, stop: int) -> Score:
        # Nothing follows the last token; its stand-in's score is dropped.
        targets = [*self.tokens[start + 1 : stop + 1], 0][: stop - start]
        return Score(sequence, targets, self._alternatives)

    def accept(self, start: int, logprobs: list[Logprob]) -> bool:
        self._logprobs[start:] = logprobs
        if len(self._logprobs) < self.prompt_length:
            return False
        self._sink(Output("", self.tokens[1:], "length", self._logprobs[:-1]))
        return True


class Generation(Request):
    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        decode: Decode | None,
        end_tokens: frozenset[int],
        context: int,
        adapter: int,
        matcher: GrammarMatcher | None,
        sink: Sink,
        continues_text: bool = True,
        images: tuple[PromptImage, ...] = (),
    ) -> None:
        """Unless the answer `continues_text`, it is decoded as a text of its own."""
        super().__init__(prompt, adapter, sink, images)
        self._sampling, self._matcher, self._sink = sampling, matcher, sink
        self._masks = [matcher.first_mask] if matcher else []
        """For its next token, and after each of its drafts."""
        self._sent_mask: Mask | None = None
        self.mask_pace = MaskPace()
        self._seed = secrets.randbits(63) if sampling.seed is None else sampling.seed % 2**64
        own_ends = frozenset() if sampling.ignore_eos and not matcher else end_tokens
        self._own_ends, self._turn_ends = own_ends, end_tokens
        self._end_tokens = own_ends.union(sampling.stop_token_ids)
        self._wanted = self._longest = min(context, len(prompt) + (sampling.max_tokens or context))
        self._decode, self._continues_text = decode or (lambda _: ""), continues_text
        self._detokenizer = Detokenizer(self._decode, prompt if continues_text else [])
        self._stops = StopFilter(sampling.stop)

    def confine(self, context: int) -> bool:
        self._longest = min(self._wanted, context)
        return len(self.tokens) < context

    @cached_property
    def first_turn_length(self) -> int:
        # Some models start a text with their end token.
        prompt = self.tokens[1 : self.prompt_length]
        return min((prompt.index(end) + 2 for end in self._turn_ends if end in prompt), default=0)

    @property
    def has_grammar(self) -> bool:
        return self._matcher is not None

    @property
    def runs_ahead(self) -> bool:
        return self._matcher is None or self.mask_pace.keeps_up

    @property
    def tokens_left(self) -> int:
        return self._longest - len(self.tokens)

    def sampling_params(self) -> SamplingParams:
        sampling = self._sampling
        # One of `stop_token_ids` may be the only token that a grammar allows.
        ends = self._own_ends if self._matcher else self._end_tokens
        return SamplingParams(
            seed=self._seed,
            temperature=sampling.temperature,
            top_k=min(sampling.top_k, 2**31 - 1),
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            logprobs=sampling.logprobs,
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            bias=sampling.logit_bias,
            banned=tuple(ends) if sampling.min_tokens else (),
            banned_until=min(self.prompt_length + sampling.min_tokens, 2**31 - 1),
        )

    def forced_tokens(self, positions: range) -> dict[int, int]:
        """Those that it must get at any of these positions, whatever the logits say."""
        return {}

    def take_masks(self, newer: list[Mask] | None) -> list[bytes | None]:
        """For its next step; see `Masks`. `newer` ones follow a token that it is yet to accept."""
        masks = newer or self._masks
        sent, self._sent_mask = self._sent_mask, next(iter(masks), None)
        return [None if mask == sent else self._allowed(mask) for mask in masks]

    def _allowed(self, mask: Mask) -> bytes:
        """A grammar knows the model's end tokens, but not an adapter's."""
        if not mask.may_end:
            return mask.allowed
        allowed = bytearray(mask.allowed)
        for token in self._own_ends:
            allowed[token // 8] |= 1 << token % 8
        return bytes(allowed)

    def prepare(self) -> None:
        if self._matcher:
            self._matcher.prepare()

    def release(self) -> None:
        if self._matcher:
            self._matcher.release()
            self._sent_mask = None

    def ask_masks(self, token: int, drafts: list[int], on_masks: OnMasks) -> bool:
        """Whether the token can be accepted only with the masks that follow it. If so, another
        thread will give those to `on_masks`."""
        if not self._matcher or token in self._end_tokens:
            return False
        self._matcher.advance(self.tokens, self.prompt_length, token, drafts, on_masks)
        return True

    def accept(self, token: int, logprob: Logprob | None, masks: list[Mask] | None = None) -> bool:
        """An accepted draft needs no `masks`, since they came before its step."""
        self.tokens.append(token)
        is_end, self._masks = token in self._end_tokens, masks or self._masks[1:]
        reason: FinishReason | None = "length" if len(self.tokens) >= self._longest else None
        if is_end or (self._masks and self._masks[0].complete):
            reason = "stop"
        piece = Output("", [token], reason, [logprob] if logprob else None)
        self._sink(piece := self._read(None if is_end else token, piece))
        return piece.finish_reason is not None

    def _read(self, token: int | None, piece: Output) -> Output:
        """The piece with its text, which may end the answer. An end token is given as None."""
        text = "" if token is None else self._detokenizer.add(token)
        if piece.finish_reason:
            text = self._stops.add(text + self._detokenizer.flush()) + self._stops.flush()
        else:
            text = self._stops.add(text)
        reason = "stop" if self._stops.stopped else piece.finish_reason
        return Output(text, piece.token_ids, reason, piece.logprobs)


class Rollout(Generation):
    """A completion that a training run draws, with the adapter that it trains."""

    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        decode: Decode,
        end_tokens: frozenset[int],
        context: int,
        sink: Sink,
    ) -> None:
        super().__init__(
            prompt, sampling, decode, end_tokens, context, POLICY, None, sink, continues_text=False
        )
        self.is_rollout = True


class TeacherForced(Generation):
    """Decodes a given text token by token, and reports each token's log-probability."""

    def __init__(self, text: list[int], adapter: int, sink: Sink) -> None:
        sampling = Sampling(max_tokens=None, temperature=0, logprobs=0)
        super().__init__(text[:1], sampling, None, frozenset(), len(text), adapter, None, sink)
        self._text = text

    def forced_tokens(self, positions: range) -> dict[int, int]:
        return {position: self._text[position] for position in positions}
