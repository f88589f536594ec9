"""Layers that keep a state of a fixed size for each request."""

from __future__ import annotations

from raysharded.layers.caches import Recurrent
from raysharded.layers.weights import WeightedModule


class RecurrentLayer(WeightedModule):
    spec: Recurrent
