"""What training does with spare memory: it captures short passes, and keeps activations."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from raysharded.planning.footprint import routed_share
from raysharded.planning.plan import StagePlan
from raysharded.planning.timing import bandwidths
from raysharded.planning.training_memory import TrainingMemory
from raysharded.stage.train_commands import PassRoom
from raysharded.stage.training_graphs import GRAPH_SIZES, MOST_PASSES

# What Python takes to launch one of a layer's three passes.
_LAUNCH_SECONDS = 2e-3
# What a training pass computes while its GPU reads a byte: from Hopper on, and before.
_OPERATIONS_PER_BYTE = (160, 100)
# Dequantizing a matrix takes as long as multiplying it by this many tokens.
_DEQUANTIZING_TOKENS = {"cuda": 350, "cpu": 48}
# The driver's, for one layer of a captured pass.
_GRAPH_LAYER_BYTES = 2**19
# A pool's partly filled pages, and FlashAttention's padding of each example.
_POOL_SLACK = 384 * 2**20


@dataclass(frozen=True)
class Speedup:
    """For one stage, whose micro-batches have up to `tokens`."""

    stage: StagePlan
    index: int
    memory: TrainingMemory
    tokens: int

    def within(self, spare: int) -> tuple[PassRoom, int]:
        """With the bytes that it takes."""
        config, in_flight = self.stage.config, self.memory.in_flight(self.index)
        graph_tokens = self._graph_tokens(spare)
        graphs = self._graph_bytes(graph_tokens) if graph_tokens else 0
        eager_tokens = self.tokens * (graph_tokens < self.tokens)
        per_row = in_flight * self.memory.kept_per_row(config.kernels, self.tokens)
        per_layer = (eager_tokens + graph_tokens) * per_row
        layers = min(max(spare - graphs, 0) // per_layer, len(config.layers))
        room = PassRoom(
            in_flight,
            kept_rows=layers * eager_tokens,
            graph_tokens=graph_tokens,
            graph_kept_rows=layers * graph_tokens,
        )
        return room, graphs + layers * per_layer

    def cost(self, room: PassRoom) -> float:
        """Of a token, in passes through the layers."""
        kept = max(room.kept_rows, room.graph_kept_rows) / self.tokens
        passes = 3 - min(kept / len(self.stage.config.layers), 1)
        launched = 0 if room.graph_tokens >= self.tokens else self._launch_bound_tokens
        every, active = self._values
        fixed = _DEQUANTIZING_TOKENS[self.stage.device.kind] * every / active
        return passes * max(self.tokens + fixed, launched) / self.tokens

    def _graph_tokens(self, spare: int) -> int:
        """Padded to that, a pass still takes no longer than launching it would."""
        config = self.stage.config
        if not (config.graphs and config.spec.model.captures_training):
            return 0
        enough = next((size for size in GRAPH_SIZES if size >= self.tokens), GRAPH_SIZES[-1])
        sizes = (size for size in GRAPH_SIZES if size <= min(self._launch_bound_tokens, enough))
        # Graphs that serve only the shorter micro-batches leave most of it to the longer ones.
        rooms = ((size, spare if size == enough else spare // 3) for size in sizes)
        return max((size for size, room in rooms if self._graph_bytes(size) <= room), default=0)

    def _graph_bytes(self, tokens: int) -> int:
        """A pool for each micro-batch in flight, and the first, eager run of a padded one."""
        config, memory = self.stage.config, self.memory
        own = memory.of_pass(config.layers, config.kernels, tokens) + config.slab_bytes
        own += MOST_PASSES * len(config.layers) * _GRAPH_LAYER_BYTES + _POOL_SLACK
        padded, plain = (
            memory.of_stage(self.index, config.layers, config.kernels, each)
            for each in (tokens, self.tokens)
        )
        return memory.in_flight(self.index) * own + max(padded - plain, 0)

    @cached_property
    def _launch_bound_tokens(self) -> float:
        """Below this, the device waits for Python."""
        device, layers = self.stage.device, len(self.stage.config.layers)
        if device.kind != "cuda":
            return 0
        rate = bandwidths([device])[0] * _OPERATIONS_PER_BYTE[device.capability < (9, 0)]
        return layers * _LAUNCH_SECONDS * rate / (2 * self._values[1])

    @cached_property
    def _values(self) -> tuple[float, float]:
        """Of the layers' matrices: all, and those that a token meets."""
        spec, layers = self.stage.config.spec, self.stage.config.layers
        linears = [x for x in spec.linears(layers) if spec.lm_head not in x.names]
        sizes = [x.inputs * x.outputs * (x.num_experts or 1) for x in linears]
        return sum(sizes), sum(n * routed_share(x) for n, x in zip(sizes, linears, strict=True))
