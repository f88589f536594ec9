"""How many tokens of prompts go into a step, and how the prompts share them."""

from __future__ import annotations

from raysharded.protocol import SchedulerOutput

# Shorter chunks lose more to reading every weight again than they gain.
_LEAST_CHUNK = 256
_LEAST_SHARE = 128
_STEP_SECONDS = 0.025
"""While anything decodes, its tokens should come about this often."""
_GRANULE = 64


class PrefillBudget:
    """It follows the measured time of steps, which grows with the prompts' contexts too."""

    def __init__(self) -> None:
        self._step_tokens = 2 * _LEAST_CHUNK

    def beside(self, decodes: int) -> int:
        return max(self._step_tokens - decodes, _LEAST_CHUNK)

    @staticmethod
    def to_overlap(prompt_tokens: int, depth: int) -> int:
        """Prompts of that many tokens in all should keep every device busy."""
        return max(-(-prompt_tokens // depth), _LEAST_CHUNK)

    def record(self, step: SchedulerOutput, seconds: float) -> None:
        chunks = int(step.spans[2, step.num_decodes :].sum())
        # A short chunk's time is mostly that of any step, and says little about a long one's.
        if chunks >= _LEAST_CHUNK and seconds > 0:
            fitting = int((step.num_decodes + chunks) * _STEP_SECONDS / seconds)
            self._step_tokens = (self._step_tokens + fitting) // 2 // _GRANULE * _GRANULE


def with_tail(count: int, need: int, most: int, streamed_tokens: int) -> int:
    """`count` of `need` tokens, or all if the rest is not worth a step and `most` allows."""
    return need if count < need < count + streamed_tokens and need <= most else count


def fair_share(needs: list[int], room: int) -> int:
    """The most that any prompt gets. Those that need less leave the rest to the others."""
    for index, need in enumerate(sorted(needs)):
        if need > (share := -(-room // (len(needs) - index))):
            return max(share, _LEAST_SHARE)
        room -= need
    return max([*needs, _LEAST_SHARE])
