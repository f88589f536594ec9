"""Generated choices of experts, since a router with random weights has no real locality."""

from __future__ import annotations

from collections import OrderedDict

import numpy as np


def skewed_routing(
    steps: int, layers: int, experts: int, top_k: int, *, skew: float, repeat: float, seed: int = 0
) -> np.ndarray:
    """[steps, layers, top_k]. An expert's popularity follows Zipf's law with the exponent `skew`,
    and each expert of a step is chosen again in the next with the probability `repeat`."""
    random = np.random.default_rng(seed)
    ranks = random.permuted(np.tile(np.arange(1, experts + 1), (layers, 1)), axis=1)
    routing, rows = np.empty((steps, layers, top_k), np.int64), np.arange(layers)[:, None]
    for step in range(steps):
        scores = random.gumbel(size=ranks.shape) - skew * np.log(ranks)
        if step:
            scores[rows, routing[step - 1]] += 1e3 * (random.random((layers, top_k)) < repeat)
        routing[step] = scores.argpartition(-top_k)[:, -top_k:]
    return routing


def lru_hit_rate(routing: np.ndarray, slots: int, warm_up: int = 0) -> float:
    """Of one exact LRU cache for all layers, after the first `warm_up` steps."""
    cache: OrderedDict[tuple[int, int], None] = OrderedDict()
    hits = 0
    for step, layers in enumerate(routing.tolist()):
        for layer, experts in enumerate(layers):
            keys = [(layer, expert) for expert in experts]
            hits += (step >= warm_up) * sum(key in cache for key in keys)
            for key in keys:
                cache[key] = None
                cache.move_to_end(key)
            while len(cache) > slots:
                cache.popitem(last=False)
    return hits / routing[warm_up:].size
