"""Split layers into consecutive ranges."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable

Cost = Callable[[int, range], float | None]
"""Of giving a stage a range, or None if that is not allowed."""


def partition(layers: int, stages: int, cost: Cost) -> list[range] | None:
    """Non-empty ranges that minimise the largest cost, or None if no split is allowed.

    If a range is not allowed, a longer one from the same start must not be either.
    """
    # By layers covered: the largest cost, the sum of squares (which evens out ties), the ranges.
    best: dict[int, tuple[float, float, list[range]]] = {0: (0.0, 0.0, [])}
    for stage in range(stages):
        last_stop = layers - (stages - 1 - stage)
        reached: dict[int, tuple[float, float, list[range]]] = {}
        for start, (worst, squares, ranges) in best.items():
            for stop in range(layers if stage == stages - 1 else start + 1, last_stop + 1):
                price = cost(stage, range(start, stop))
                if price is None:
                    break
                score = (max(worst, price), squares + price**2)
                if stop not in reached or score < reached[stop][:2]:
                    reached[stop] = (*score, [*ranges, range(start, stop)])
        best = reached
    return best[layers][2] if layers in best else None


def partition_at(cuts: Iterable[int], stages: int, cost: Cost) -> list[range] | None:
    """The same, where ranges may end only at these layers, of which the last is the model's end."""
    bounds = [0, *cuts]

    def layers(segments: range) -> range:
        return range(bounds[segments.start], bounds[segments.stop])

    split = partition(len(bounds) - 1, stages, lambda stage, own: cost(stage, layers(own)))
    return None if split is None else [*map(layers, split)]


def can_partition_at(cuts: Iterable[int], stages: int, fits: Callable[[int, range], bool]) -> bool:
    """Whether `partition_at` would find a split. It asks about each cut only once or twice."""
    *inner, end = cuts
    starts = [0]
    for stage in range(stages - 1):
        stops, untried = [], deque(inner)
        for start in starts:
            while untried and (untried[0] <= start or fits(stage, range(start, untried[0]))):
                if (stop := untried.popleft()) > start:
                    stops.append(stop)
        starts = stops
    return any(fits(stages - 1, range(start, end)) for start in reversed(starts))
