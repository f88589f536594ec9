"""Where in an adapter's file the update to a linear, or to a stack of experts, lies.

PEFT keeps a stack's matrices flat: A is [experts * rank, inputs], B is [outputs, rank * experts].
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import torch

from raysharded.checkpoint.tensors import TensorFiles
from raysharded.layers.linear import Lora
from raysharded.layers.weights import LinearSpec


def unflatten(lora: Lora, experts: int) -> Lora:
    """Views of a stack's flat matrices: [experts, rank, inputs] and [experts, outputs, rank]."""
    lora_a, lora_b = lora
    return Lora(
        lora_a.unflatten(0, (experts, -1)), lora_b.unflatten(1, (-1, experts)).movedim(2, 0)
    )


@dataclass(frozen=True)
class Pair:
    """The keys of an A and a B."""

    lora_a: str
    lora_b: str
    rank: int
    scale: float
    experts: int = 0
    """Of a stack."""

    def read(self, files: TensorFiles) -> Lora:
        """B is float32, and without the scale."""
        lora_a, lora_b = files.read(self.lora_a), files.read(self.lora_b)
        if not self.experts:
            return Lora(lora_a, lora_b.float())
        # Stages hold B transposed, which is far faster to make while it has two dimensions.
        return unflatten(Lora(lora_a, lora_b.T.contiguous().T.float()), self.experts)


@dataclass(frozen=True)
class NamedExperts:
    """Pairs for single experts' linears, which are read as one pair for their stack.

    The parts of an expert take ranks of their own, so B is block-diagonal. The rest is zero.
    """

    stack: LinearSpec
    pairs: dict[tuple[int, int], Pair]
    """By expert and part."""

    @cached_property
    def rank(self) -> int:
        ranks = Counter[int]()
        for (expert, _), pair in self.pairs.items():
            ranks[expert] += pair.rank
        return max(ranks.values())

    @cached_property
    def scale(self) -> float:
        return max((pair.scale for pair in self.pairs.values()), key=abs) or 1.0

    def singles(self) -> dict[str, NamedExperts]:
        """Each expert that it changes, as a stack of its own."""
        by_expert: dict[int, dict[tuple[int, int], Pair]] = {}
        for (expert, part), pair in self.pairs.items():
            by_expert.setdefault(expert, {})[0, part] = pair
        singles = (NamedExperts(self.stack.single(e), own) for e, own in by_expert.items())
        return {each.stack.stacked_name: each for each in singles}

    def read(self, files: TensorFiles) -> Lora:
        """See `Pair.read`."""
        stack, taken = self.stack, Counter[int]()
        lora_a = torch.zeros(stack.num_experts, self.rank, stack.inputs)
        lora_b = torch.zeros(stack.num_experts, stack.outputs, self.rank)
        parts = lora_b.split(stack.parts, 1)
        for (expert, part), pair in self.pairs.items():
            own, ranks = pair.read(files), slice(taken[expert], taken[expert] + pair.rank)
            lora_a[expert, ranks] = own.lora_a
            parts[part][expert, :, ranks] = own.lora_b * (pair.scale / self.scale)
            taken[expert] += pair.rank
        return Lora(lora_a, lora_b)
