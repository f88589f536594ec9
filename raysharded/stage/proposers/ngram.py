"""Propose the tokens that followed a request's last n-gram earlier in its context."""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakKeyDictionary

from torch import Tensor

from raysharded.layers.context import PagedContext
from raysharded.stage.config import StageConfig
from raysharded.stage.input_batch import InputBatch
from raysharded.stage.proposers.draft_length import best_length, draft_cost
from raysharded.stage.proposers.interface import ReadDrafts
from raysharded.stage.request_table import RunningRequest
from raysharded.stage.sampler import Sampled

_MATCH_LENGTHS = (2, 4, 8)
_FIRST_LENGTH = 2
_LONGEST_REST = 48
_PRIOR_RATE, _DECAY = 0.5, 0.9


class NgramLookup:
    """One request's. It predicts each token on the side, and drafts only while that holds.
    Drafts grow longer while they are accepted, and rarer while they are rejected."""

    def __init__(self) -> None:
        self.cost = 0.0
        """Of checking one draft, in plain steps. If any, it drafts only as many as pay."""
        self._rate = _PRIOR_RATE
        """A moving average of whether a prediction holds, given that the one before it did."""
        self._text = ""
        """A character for each token, since `rfind` beats any index that Python could keep."""
        self._source: int | None = None
        """Where in the text the predicted next token stands."""
        self._holds, self._proposed = False, ""
        self._length, self._rest, self._resting_until = _FIRST_LENGTH, 0, 0

    def follow(self, tokens: list[int]) -> bool:
        """Whether it would draft now. `tokens` only ever grow."""
        if news := "".join(map(chr, tokens[len(self._text) :])):
            self._text += news
            self._judge(news)
            source = self._source
            if self.cost and self._holds and source is not None:
                self._note_rate(self._text[source : source + len(news)], news)
            if source is not None and self._text.startswith(news, source):
                self._source, self._holds = source + len(news), True
            else:
                self._source, self._holds = self._search(), False
        return self._holds and len(self._text) >= self._resting_until and self._paying(1) > 0

    def propose(self, tokens: list[int], most: int) -> list[int]:
        if not self.follow(tokens) or self._source is None:
            return []
        self._length = count = self._paying(min(self._length, most))
        # What reaches the end is a cycle, and may go round again.
        self._proposed = (self._text[self._source : self._source + count] * count)[:count]
        return list(map(ord, self._proposed))

    def _paying(self, most: int) -> int:
        return best_length(self._rate, self.cost, most) if self.cost else most

    def _note_rate(self, predicted: str, news: str) -> None:
        for expected, token in zip(predicted, news, strict=True):
            self._rate = _DECAY * self._rate + (1 - _DECAY) * (expected == token)
            if expected != token:
                return

    def _search(self) -> int | None:
        """After the latest of the longest matches."""
        text, source, stop = self._text, None, len(self._text) - 1
        for length in _MATCH_LENGTHS:
            if (found := text.rfind(text[-length:], 0, stop)) < 0:
                break
            source = stop = found + length
        return source

    def _judge(self, news: str) -> None:
        drafts, self._proposed = self._proposed, ""
        if not drafts:
            return
        if news[0] != drafts[0]:
            self._length, self._rest = _FIRST_LENGTH, min(2 * self._rest + 1, _LONGEST_REST)
            self._resting_until = len(self._text) + self._rest - 1
        elif news.startswith(drafts):
            self._length, self._rest = 2 * self._length, self._rest // 4
        else:
            self._length = max(len(news), _FIRST_LENGTH)


class NgramProposer:
    def __init__(self, config: StageConfig) -> None:
        # In place of an MTP layer that could not be loaded, the cost is mostly that layer's.
        is_free = config.drafter is not None and not config.limits.streamed_tokens
        self._config = replace(config, draft_cost=0.0) if is_free else config
        self._lookups: WeakKeyDictionary[RunningRequest, NgramLookup] = WeakKeyDictionary()

    def launch(
        self, batch: InputBatch, ctx: PagedContext, hidden: Tensor, sampled: Sampled | None
    ) -> ReadDrafts | None:
        most, drafting = batch.step.max_drafts, []
        for index, sequence in enumerate(batch.step.sampled if most else ()):
            if (request := batch.requests[sequence]) not in self._lookups:
                self._lookups[request] = NgramLookup()
            self._lookups[request].cost = draft_cost(self._config, len(batch.step.sampled))
            if self._lookups[request].follow(request.tokens):
                drafting.append((index, request))
        if not drafting:
            return None
        return lambda: {i: self._lookups[each].propose(each.tokens, most) for i, each in drafting}
