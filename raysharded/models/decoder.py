"""What the families with a file of their own have in common: embedding, layers, norm and head."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Set
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor, nn

from raysharded.kernels.interface import TRAINED_HEAD_SIZE
from raysharded.layers.attention import QKNorm
from raysharded.layers.caches import CacheSpec
from raysharded.layers.context import ForwardContext
from raysharded.layers.embedding import Embedding
from raysharded.layers.linear import Linear
from raysharded.layers.rotary import Rotary, RotarySpec
from raysharded.layers.weights import LinearSpec, WeightLoader, WeightSpec, load_weights, weights_of
from raysharded.models.config import context_limits, head_dim_of, rotary_spec
from raysharded.models.interface import ModelInfo, Outside, Place, Scratch, StageModel, caches_of
from raysharded.models.mtp import MtpModel
from raysharded.models.vision import BuildTower

_TEXT_PREFIX = re.compile(r"^model(\.language_model)?(?=\.)")
_OTHER_MODULES = frozenset(
    (
        *("mtp.", "model.visual.", "model.vision_tower.", "model.embed_vision."),
        *("model.audio_tower.", "model.embed_audio."),
    )
)


def text_prefix(config: Any) -> str:
    """The module that holds the embedding and the layers."""
    return "model.language_model" if hasattr(config, "text_config") else "model"


class Decoder(StageModel):
    """A layer takes `x, residual, angles, ctx` and returns `x, residual`. The hidden state is the
    sum of those two, and the next norm does the adding."""

    model_types: ClassVar[tuple[str, ...]] = ()
    """Under which the registry lists the family."""
    required_sizes: ClassVar[tuple[str, ...]] = (
        *("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size"),
    )
    """Keys that config.json must have, since transformers would fill in another model's."""
    num_mtp_layers: int = 0
    """For multi-token prediction, which checkpoints may store as further layers."""
    vision_tower: ClassVar[BuildTower | None] = None
    """For a family that takes images."""

    @classmethod
    def supports(cls, raw: dict[str, Any]) -> bool:
        """Whether it has the text config's options. If not, transformers' layers run it."""
        return True

    def __init__(
        self,
        config: Any,
        embedding: str,
        make_layer: Callable[[int], nn.Module],
        norm: nn.Module,
        rotary: RotarySpec | None = None,
    ) -> None:
        """`config` may be a multimodal model's. By default, `rotary` covers the whole head."""
        super().__init__()
        tied, config = bool(config.tie_word_embeddings), config.get_text_config(decoder=True)
        hidden_size, vocab_size = config.hidden_size, config.vocab_size
        if rotary is None:
            rotary = rotary_spec(config, head_dim_of(config))
            if 2 * len(rotary.frequencies) != head_dim_of(config):
                raise ValueError("rotary embeddings over only part of a head are not supported")
        self.embed_tokens = Embedding(embedding, vocab_size, hidden_size)
        self.layers = nn.ModuleDict(
            {str(i): make_layer(i) for i in range(config.num_hidden_layers)}
        )
        self.norm = norm
        self.lm_head = Linear(
            LinearSpec(("lm_head",), (vocab_size,), hidden_size, quantizable=False)
        )
        context, longest_context = context_limits(config)
        self.info = ModelInfo(
            num_layers=len(self.layers),
            hidden_size=hidden_size,
            vocab_size=vocab_size,
            context=context,
            longest_context=longest_context,
            rotary=rotary,
            embedding=self.embed_tokens.spec.name,
            lm_head="lm_head",
            tied=tied,
        )

    def weights(self) -> Iterator[tuple[Place, WeightSpec]]:
        parts: list[tuple[Place, nn.Module]] = [(Outside.FIRST, self.embed_tokens)]
        parts += [(int(index), layer) for index, layer in self.layers.items()]
        parts += [(Outside.LAST, self.norm), (Outside.LAST, self.lm_head)]
        return ((place, weight) for place, module in parts for weight in weights_of(module))

    def caches(self) -> Iterator[tuple[int, CacheSpec]]:
        for index, layer in self.layers.items():
            yield from ((int(index), cache) for cache in caches_of(layer))

    def make_mtp(self, config: Any) -> MtpModel | None:
        """The family's MTP layer, if it has one. `config` is the text model's."""
        return None

    @property
    def captures_training(self) -> bool:
        specs = (layer.spec for layer in self.attention_layers())
        too_wide = any(x.head_dim > TRAINED_HEAD_SIZE and not x.latent_dim for x in specs)
        return not (too_wide or self.indexers() or self.ngram_embeddings())

    def unused_tensors(self) -> Set[str]:
        mtp = range(self.info.num_layers, self.info.num_layers + self.num_mtp_layers)
        return _OTHER_MODULES | {f"model.layers.{index}." for index in mtp}

    @cached_property
    def _unused_prefixes(self) -> tuple[str, ...]:
        return tuple(self.unused_tensors())

    def declared_name(self, stored: str) -> str | None:
        """None for a tensor that text never meets. A multimodal model and its text-only class
        open each other's checkpoints."""
        if stored.startswith(self._unused_prefixes):
            return None
        own = self.info.embedding.rpartition(".embed_tokens")[0]
        return _TEXT_PREFIX.sub(own, stored) if own else stored

    def scratch(self) -> Scratch:
        if not any(isinstance(module, QKNorm) for module in self.modules()):
            return Scratch()
        # Training keeps the heads before and after their norm. PyTorch's keeps float32 copies.
        spec = self.attention_layers()[0].spec
        qkv = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim
        return Scratch(per_trained_token=2 * qkv, plain_per_trained_token=10 * qkv)

    def load(self, layers: range, loader: WeightLoader) -> Iterator[None]:
        self.layers = nn.ModuleDict({str(index): self.layers[str(index)] for index in layers})
        self._rotary = Rotary(self.info.rotary, loader.device)
        if layers.start == 0:
            self.embed_tokens.load(loader)
        if layers.stop == self.info.num_layers:
            load_weights(self.norm, loader)
            self.lm_head.load(loader)
        else:
            del self.lm_head
        for layer in self.layers.values():
            load_weights(layer, loader)
            yield

    def embed(self, ctx: ForwardContext) -> Tensor:
        """The first layer's input: the tokens' embeddings, or the vision tower's in their place."""
        x = self.embed_tokens(ctx)
        return x.index_copy_(0, ctx.images.rows, ctx.images.embeddings) if ctx.images else x

    def forward(self, layers: range, hidden: Tensor | None, ctx: ForwardContext) -> Tensor:
        x = self.embed(ctx) if layers.start == 0 else hidden
        angles, residual = self._rotary(ctx.rope_positions(), ctx.rotary_lengths), None
        for index in layers:
            x, residual = self.layers[str(index)](x, residual, angles, ctx)
        assert x is not None and residual is not None
        return x + residual

    def mtp_input(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        return self.norm(hidden, None, ctx)[0]

    def logits(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        return self.lm_head(self.norm(hidden, None, ctx)[0], ctx)
