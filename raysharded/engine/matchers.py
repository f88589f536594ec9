"""llguidance's matchers. This runs in worker processes, since a schema can make any call to them
slow, large or fatal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from raysharded.errors import InputError, summary

if TYPE_CHECKING:
    from llguidance import LLMatcher

MASK_SLOTS = 32
_WARM_UP = 'start: %json {"properties": {"a": {"type": "string"}}}'


class Mask(NamedTuple):
    allowed: bytes
    """A bit for each token that may come next."""
    complete: bool
    """Whether the answer must end here."""
    may_end: bool

    def allows(self, token: int) -> bool:
        return 0 <= token < 8 * len(self.allowed) and bool(
            self.allowed[token // 8] >> token % 8 & 1
        )


EncodedMask = int | tuple[int, bytes, bool, bool]
"""The slot of a mask that was sent before, or a slot and the mask that takes it over."""


class MaskEncoder:
    """Remembers the masks that a worker has sent last, since an answer's masks repeat."""

    def __init__(self) -> None:
        self._slots: dict[Mask, int] = {}

    def encode(self, mask: Mask) -> EncodedMask:
        slots = self._slots
        if mask in slots:
            slots[mask] = slot = slots.pop(mask)
            return slot
        slots[mask] = slot = len(slots) if len(slots) < MASK_SLOTS else slots.pop(next(iter(slots)))
        return (slot, *mask)


class MaskDecoder:
    """Must get all that one `MaskEncoder` gives, in order. A repeated mask is the same object."""

    def __init__(self) -> None:
        self._masks: dict[int, Mask] = {}

    def decode(self, encoded: EncodedMask) -> Mask:
        if isinstance(encoded, int):
            return self._masks[encoded]
        mask = self._masks[encoded[0]] = Mask(*encoded[1:])
        return mask


class Matchers:
    """A worker's state: the grammar that it compiled last, and each answer's place in it."""

    def __init__(self, tokenizer_json: str, vocabulary: int, end_tokens: list[int]) -> None:
        from llguidance import LLTokenizer

        try:
            self._tokenizer = LLTokenizer(tokenizer_json, vocabulary, end_tokens or None)
        except Exception as error:
            raise InputError(
                f"This model's tokenizer cannot follow a JSON Schema: {summary(error)}"
            ) from None
        self._end_tokens = end_tokens
        self._answers: dict[int, LLMatcher] = {}
        self._encoder = MaskEncoder()
        # What llguidance builds at its first use is then inherited by every worker.
        self._start = self._matcher(_WARM_UP)

    def compile(self, lark: str) -> Mask | InputError:
        self._answers, self._encoder = {}, MaskEncoder()
        self._start = self._matcher(lark)
        return _next_mask(self._start)

    def advance(
        self, key: int, tokens: list[int], drafts: Sequence[int], released: Sequence[int]
    ) -> list[EncodedMask] | InputError:
        """The masks after an answer's new `tokens` and after its drafts, for a `MaskDecoder`."""
        for other in released:
            self._answers.pop(other, None)
        if key not in self._answers:
            self._answers[key] = self._start.deep_copy()
        matcher = self._answers[key]
        matcher.consume_tokens(tokens)
        mask = _next_mask(matcher)
        if isinstance(mask, InputError):
            return mask
        masks = [mask, *self._draft_masks(matcher, mask, drafts)]
        return [self._encoder.encode(each) for each in masks]

    def _draft_masks(self, matcher: LLMatcher, mask: Mask, drafts: Sequence[int]) -> Iterator[Mask]:
        trial = None
        for draft in drafts:
            if mask.complete or draft in self._end_tokens or not mask.allows(draft):
                return
            # After a `rollback`, llguidance can answer with a mask that it cached for the drafts.
            trial = trial or matcher.deep_copy()
            trial.consume_token(draft)
            following = _next_mask(trial)
            if isinstance(following, InputError):
                return  # The answer may never get there.
            yield (mask := following)

    def _matcher(self, lark: str) -> LLMatcher:
        from llguidance import LLMatcher

        return LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0)


def _next_mask(matcher: LLMatcher) -> Mask | InputError:
    allowed = matcher.compute_bitmask()
    if matcher.is_error():
        # What follows the first blank line is the parser's state and the whole grammar.
        problem = matcher.get_error().partition("\n\n")[0].partition("<state>")[0]
        return InputError(f"The JSON Schema cannot be enforced: {summary(Exception(problem))}")
    return Mask(allowed, matcher.is_stopped(), matcher.is_accepting())
