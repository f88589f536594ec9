"""A model's declarations, gathered for those who check, download, plan and adapt its weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from raysharded.kernels.recurrent import MAX_DRAFT_TOKENS
from raysharded.layers.caches import CacheSpec, Paged, Recurrent
from raysharded.layers.weights import LinearSpec, TensorSpec, WeightSpec
from raysharded.models.interface import ModelInfo, Outside, Place, Scratch, StageModel, holds


@dataclass(frozen=True)
class ModelSpec(ModelInfo):
    model: StageModel = field(compare=False)
    """Without weights."""

    @classmethod
    def of(cls, model: StageModel) -> ModelSpec:
        return cls(**vars(model.info), model=model)

    @cached_property
    def weights_by_place(self) -> dict[Place, list[WeightSpec]]:
        """In the order in which a token meets them."""
        places: list[Place] = [Outside.FIRST, Outside.EVERY, *range(self.num_layers), Outside.LAST]
        by_place: dict[Place, list[WeightSpec]] = {place: [] for place in places}
        for place, weight in self.model.weights():
            by_place[place].append(weight)
        return by_place

    @cached_property
    def caches_by_layer(self) -> dict[int, list[CacheSpec]]:
        by_layer: dict[int, list[CacheSpec]] = defaultdict(list)
        for layer, cache in self.model.caches():
            by_layer[layer].append(cache)
        return {layer: by_layer[layer] for layer in range(self.num_layers)}

    @cached_property
    def cuts(self) -> dict[int, int]:
        """See `StageModel.cuts`."""
        return dict(sorted(self.model.cuts().items()))

    @cached_property
    def scratch(self) -> Scratch:
        return self.model.scratch()

    @property
    def max_stages(self) -> int:
        return len(self.cuts)

    def segments(self, layers: range) -> list[range]:
        """The shortest runs of these layers that can run by themselves."""
        stops = (cut for cut in self.cuts if layers.start < cut <= layers.stop)
        return [range(*bounds) for bounds in pairwise((layers.start, *stops))]

    def weights(self, layers: range | None = None) -> Iterator[WeightSpec]:
        """Those of a stage with these layers, or all."""
        for place, weights in self.weights_by_place.items():
            if layers is None or holds(layers, self.num_layers, place):
                yield from weights

    def linears(self, layers: range | None = None) -> list[LinearSpec]:
        """A layer's experts count as one."""
        return [weight for weight in self.weights(layers) if isinstance(weight, LinearSpec)]

    def tensors(self, layers: range | None = None) -> Iterator[TensorSpec]:
        """Everything but the linears' matrices."""
        for weight in self.weights(layers):
            yield from [weight] if isinstance(weight, TensorSpec) else weight.biases()

    def matrix_shapes(self, layers: range | None = None) -> dict[str, tuple[int, int]]:
        """Outputs and inputs, by the name of each of the checkpoint's linears, expert by expert."""
        return {
            name.format(expert): (outputs, linear.inputs)
            for linear in self.linears(layers)
            for expert in range(linear.num_experts or 1)
            for name, outputs in zip(linear.names, linear.parts, strict=True)
        }

    @property
    def embedding_matrix(self) -> str:
        """See `TensorSpec.matrix_name`."""
        return self.embedding.removesuffix(".weight")

    @property
    def head_weight(self) -> str:
        return f"{self.lm_head}.weight"

    @cached_property
    def paged_caches(self) -> list[Paged]:
        return [c for each in self.caches_by_layer.values() for c in each if isinstance(c, Paged)]

    @cached_property
    def recurrent_caches(self) -> list[Recurrent]:
        caches = self.caches_by_layer.values()
        return [cache for each in caches for cache in each if isinstance(cache, Recurrent)]

    @cached_property
    def window(self) -> int | None:
        """Layers with a window share one pool, which keeps what the widest of them sees."""
        return max((cache.window for cache in self.paged_caches if cache.window), default=None)

    @cached_property
    def lookbehind(self) -> int:
        """How many of the tokens before a step's own the model reads by their ids."""
        return max((each.lookbehind for each in self.model.ngram_embeddings()), default=0)

    @property
    def max_draft_tokens(self) -> int | None:
        """How many of a request's draft tokens its state can take back, if there is a limit."""
        if not self.recurrent_caches:
            return None
        return 0 if self.model.runs_requests_apart else MAX_DRAFT_TOKENS

    @cached_property
    def has_prompt_graphs(self) -> bool:
        """Latent attention and indexers choose their kernels by a prompt's exact lengths."""
        return not (self.model.indexers() or any(each.latent_dim for each in self.paged_caches))

    @cached_property
    def has_growing_state(self) -> bool:
        """Such state is a request's alone, so the model has no prefix cache."""
        return any(cache.grows for cache in self.recurrent_caches)
