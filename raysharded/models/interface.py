"""What a stage, the loader and the planner ask of a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from torch import Tensor, nn

from raysharded.layers.attention import Attention
from raysharded.layers.caches import CacheSpec, Recurrent
from raysharded.layers.context import ForwardContext
from raysharded.layers.indexer import Indexer, PagedMean
from raysharded.layers.ngram_embedding import NgramEmbedding
from raysharded.layers.recurrent import RecurrentLayer
from raysharded.layers.rotary import RotarySpec
from raysharded.layers.weights import WeightLoader, WeightSpec

MAX_SLICE = 256
MAX_SCORES = 2**21
"""A model that runs requests apart takes a request's tokens in slices of at most `MAX_SLICE`, and
fewer in a long context, so that tokens times keys stay within this."""


class Outside(Enum):
    """Which stages hold a weight that belongs to no layer."""

    FIRST = "first"
    LAST = "last"
    EVERY = "every"


Place = int | Outside
"""A layer's index, or else where the weight goes."""


def holds(layers: range, num_layers: int, place: Place) -> bool:
    if isinstance(place, int):
        return place in layers
    if place is Outside.FIRST:
        return layers.start == 0
    return place is Outside.EVERY or layers.stop == num_layers


def caches_of(layer: nn.Module) -> Iterator[CacheSpec]:
    stateful = Attention | Indexer | PagedMean | RecurrentLayer
    return (module.spec for module in layer.modules() if isinstance(module, stateful))


class Scratch(NamedTuple):
    """Bytes of temporary tensors that do not follow from a layer's linears and attention."""

    per_token: int = 0
    per_trained_token: int = 0
    per_key: int = 0
    """For each token of the context."""
    per_score: int = 0
    """For each pair of a token and a key, where attention holds all its scores."""
    per_trained_score: int = 0
    per_stage: int = 0
    plain_per_trained_token: int = 0
    """Without the Triton kernels, in addition. So is the next."""
    plain_per_trained_score: int = 0
    per_backward_token: int = 0
    """While a kernel's backward pass runs, beside what is kept for it."""

    def kept_per_trained_token(self, plain: bool, longest: int) -> int:
        """From a layer's forward pass to its backward pass, in examples of `longest` tokens."""
        extra = self.plain_per_trained_token + self.plain_per_trained_score * longest
        return self.per_trained_token + self.per_trained_score * longest + plain * extra


@dataclass(frozen=True)
class ModelInfo:
    num_layers: int
    hidden_size: int
    vocab_size: int
    context: int
    """The default, where memory allows."""
    longest_context: int
    """The most that may be asked for; at least `context`."""
    rotary: RotarySpec
    embedding: str
    """The name of its tensor."""
    lm_head: str
    """The name of its linear."""
    tied: bool
    """Whether the head is the embedding."""


class StageModel(nn.Module, ABC):
    """It is built without weights, and then describes itself. A stage loads a copy with its range
    of layers.

    Between layers, activations are one matrix with a row per token. A model with several residual
    streams puts them side by side.
    """

    info: ModelInfo
    why_no_graphs: str | None = None
    """What keeps its decode step from being captured as a CUDA graph."""
    summary: str | None = None
    """A line for the log, if there is anything to say about how it runs."""
    rope_lookback: int = 0
    """If each token also needs the rotary position of an earlier one: how much earlier."""

    @abstractmethod
    def weights(self) -> Iterator[tuple[Place, WeightSpec]]: ...

    @abstractmethod
    def caches(self) -> Iterator[tuple[int, CacheSpec]]:
        """With the index of their layer."""

    def cuts(self) -> Mapping[int, int]:
        """For each layer at which a later stage may begin, and for the end of the last layer: the
        width of the activations there."""
        return dict.fromkeys(range(1, self.info.num_layers + 1), self.info.hidden_size)

    def aliases(self) -> Mapping[str, str]:
        """For a declared tensor, another name under which checkpoints may store it."""
        return {}

    def unused_tensors(self) -> Set[str]:
        """The names, or how they begin, of those that text never meets, as in a vision tower."""
        return set()

    @property
    def captures_training(self) -> bool:
        """Whether the Triton kernels take its training passes without help from the host."""
        return False

    def scratch(self) -> Scratch:
        return Scratch()

    @abstractmethod
    def load(self, layers: range, loader: WeightLoader) -> Iterator[None]:
        """Keep only these layers. It yields after each."""

    @abstractmethod
    def forward(self, layers: range, hidden: Tensor | None, ctx: ForwardContext) -> Tensor:
        """Run loaded layers from one cut to another. Layer 0 starts from the token ids."""

    @abstractmethod
    def logits(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        """From some rows of the last layer's output. `ctx` is for those rows."""

    def mtp_input(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        """What an MTP layer takes, from the last layer's output."""
        raise NotImplementedError

    def attention_layers(self) -> list[Attention]:
        return [module for module in self.modules() if isinstance(module, Attention)]

    @cached_property
    def runs_requests_apart(self) -> bool:
        """Whether each request has a cache that only the model reads, and a call of its own."""
        has_state = any(isinstance(cache, Recurrent) for _, cache in self.caches())
        return has_state and not self.recurrent_layers()

    def indexers(self) -> list[Indexer]:
        return [module for module in self.modules() if isinstance(module, Indexer)]

    def key_caches(self) -> list[Indexer | PagedMean]:
        """The modules that declare `PooledKeys`."""
        return [module for module in self.modules() if isinstance(module, Indexer | PagedMean)]

    def ngram_embeddings(self) -> list[NgramEmbedding]:
        return [module for module in self.modules() if isinstance(module, NgramEmbedding)]

    def recurrent_layers(self) -> list[RecurrentLayer]:
        return [module for module in self.modules() if isinstance(module, RecurrentLayer)]
