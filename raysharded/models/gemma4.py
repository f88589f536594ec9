"""Gemma 4: windowed and full attention with heads of different sizes, and a norm on both sides of
every block. The small models add an input for each layer and share keys between layers; the
mixture runs its experts beside the MLP."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, cast

import torch
from torch import Tensor, nn

from raysharded.kernels.interface import Norm, Sandwich, ScoreOptions
from raysharded.layers.attention import Attention, even_out
from raysharded.layers.caches import Paged
from raysharded.layers.context import Angles, ForwardContext
from raysharded.layers.embedding import ScaledEmbedding
from raysharded.layers.linear import Linear, linear
from raysharded.layers.mlp import GatedMLP
from raysharded.layers.moe import FusedMoE
from raysharded.layers.norm import Gains, RMSNorm
from raysharded.layers.rotary import Rotary
from raysharded.layers.router import Router, RoutingRule
from raysharded.layers.weights import LinearSpec, WeightLoader, WeightSpec, load_weights, weights_of
from raysharded.models.config import rotary_spec
from raysharded.models.decoder import Decoder, text_prefix
from raysharded.models.gemma4_vision import Gemma4VisionTower
from raysharded.models.interface import Outside, Place, Scratch

_FULL, _SLIDING = "full_attention", "sliding_attention"
_UNSCALED = ScoreOptions(scale=1.0)

SharedKV = dict[str, tuple[Attention, Tensor | None]]
"""By layer type: the latest layer with keys and values, and what `norm_and_rotate` gave it."""


class Gemma4Cache(Attention):
    def __init__(self, spec: Paged, qk_norm: Gains) -> None:
        super().__init__(spec)
        self.qk_norm = qk_norm

    def key_channels(self) -> tuple[Tensor, Tensor]:
        return even_out(self.qk_norm.weight[1], self.spec)


class Gemma4Attention(nn.Module):
    """A layer that shares an earlier layer's keys and values projects only queries. With
    `attention_k_eq_v`, a full layer's values are its keys before their norm."""

    def __init__(self, config: Any, prefix: str, kind: str, shares_kv: bool) -> None:
        super().__init__()
        own, bias = config.per_layer_config[kind], config.attention_bias
        self._kind, self._head_dim, self._eps = kind, own.head_dim, config.rms_norm_eps
        heads, kv_heads = config.num_attention_heads, own.num_key_value_heads
        parts = "q" if shares_kv else "qk" if config.attention_k_eq_v and kind == _FULL else "qkv"
        names = tuple(f"{prefix}.{part}_proj" for part in parts)
        widths = tuple((heads if part == "q" else kv_heads) * own.head_dim for part in parts)
        self.qkv_proj = Linear(LinearSpec(names, widths, config.hidden_size, bias))
        self.o_proj = linear(f"{prefix}.o_proj", config.hidden_size, widths[0], bias)
        self.qk_norm = Gains([f"{prefix}.{part}_norm.weight" for part in parts[:2]], own.head_dim)
        window = config.sliding_window if kind == _SLIDING else None
        spec = Paged(heads, kv_heads, own.head_dim, window, uneven_keys=True)
        self.cache = None if shares_kv else Gemma4Cache(spec, self.qk_norm)

    def forward(self, x: Tensor, angles: Angles, shared: SharedKV, ctx: ForwardContext) -> Tensor:
        x = self.qkv_proj(x, ctx).view(len(x), -1, self._head_dim)
        cache, norm = (
            self.cache or shared[self._kind][0],
            Norm(self.qk_norm.weight, None, self._eps),
        )
        queries, kv = ctx.norm_and_rotate(cache, x, angles, norm)
        if self.cache:
            shared[self._kind] = cache, kv
        x = ctx.attend(cache, queries, shared[self._kind][1], _UNSCALED)
        return self.o_proj(x.flatten(1), ctx)


class Gemma4MLP(GatedMLP):
    """GeGLU. A norm follows, so training needs the last linear's output."""

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        return super().forward(x, ctx.needing_outputs())

    def activate(self, gate_up: Tensor, ctx: ForwardContext) -> Tensor:
        return ctx.gated_gelu(gate_up)


class PerLayerEmbedding(nn.Module):
    """The inputs of all layers, side by side. An image's tokens read the padding token's row."""

    def __init__(self, config: Any, prefix: str) -> None:
        super().__init__()
        self._size, self._hidden_size = config.hidden_size_per_layer_input, config.hidden_size
        self._pad_token = config.pad_token_id or 0
        width = config.num_hidden_layers * self._size
        self.table = ScaledEmbedding(
            f"{prefix}.embed_tokens_per_layer",
            config.vocab_size_per_layer_input,
            width,
            scale=self._size**0.5,
        )
        names = (f"{prefix}.per_layer_model_projection",)
        self.projection = Linear(
            LinearSpec(names, (width,), config.hidden_size, quantizable=False, lora="serve")
        )
        self.norm = RMSNorm(f"{prefix}.per_layer_projection_norm", self._size, config.rms_norm_eps)

    def forward(self, embedded: Tensor, ctx: ForwardContext) -> Tensor:
        x = self.projection(embedded, ctx) * self._hidden_size**-0.5
        x = self.norm(x.view(-1, self._size), None, ctx)[0].view(len(embedded), -1)
        if ctx.images:
            token_ids = ctx.token_ids.index_fill(0, ctx.images.rows, self._pad_token)
            ctx = replace(ctx, token_ids=token_ids)
        return (x + self.table(ctx)) * 0.5**0.5


class PerLayerGate(nn.Module):
    """The hidden state gates the layer's own input."""

    def __init__(self, config: Any, prefix: str) -> None:
        super().__init__()
        size, hidden_size = config.hidden_size_per_layer_input, config.hidden_size
        self.gate = linear(f"{prefix}.per_layer_input_gate", size, hidden_size)
        self.projection = linear(f"{prefix}.per_layer_projection", hidden_size, size)
        self.post_norm = Gains([f"{prefix}.post_per_layer_input_norm.weight"], hidden_size)

    def forward(self, hidden: Tensor, own_input: Tensor, ctx: ForwardContext) -> Tensor:
        gate = nn.functional.gelu(self.gate(hidden, ctx), approximate="tanh")
        return self.projection(gate * own_input, ctx)


class Gemma4Layer(nn.Module):
    """Everything between two blocks is one `sandwich_norm`, even where a layer ends. So a layer
    gets its input normed, and applies the next layer's input norm."""

    def __init__(self, config: Any, prefix: str, index: int) -> None:
        super().__init__()
        size, self._eps = config.hidden_size, config.rms_norm_eps
        self.kind, shares_kv = config.layer_types[index], config.kv_sharing_modes[index] == "reuse"
        self.self_attn = Gemma4Attention(config, f"{prefix}.self_attn", self.kind, shares_kv)
        width = config.intermediate_size * (2 if shares_kv and config.use_double_wide_mlp else 1)
        self.mlp = Gemma4MLP(f"{prefix}.mlp", size, width)

        pre, post = (f"{prefix}.{side}_feedforward_layernorm" for side in ("pre", "post"))
        before, after, self.moe = {f"{pre}.weight": 1.0}, [f"{post}.weight"], None
        if config.enable_moe_block:
            before |= {f"{pre}_2.weight": 1.0, f"{prefix}.router.scale": size**-0.5}
            after += [f"{post}_1.weight", f"{post}_2.weight"]
            router = Router(
                f"{prefix}.router.proj",
                size,
                RoutingRule(config.num_experts, config.top_k_experts),
                expert_scales=f"{prefix}.router.per_expert_scale",
            )
            self.moe = FusedMoE(
                prefix, router, config.moe_intermediate_size, activation="gelu_tanh"
            )
        self.input_norm = Gains([f"{prefix}.input_layernorm.weight"], size)
        self.post_attention_norm = Gains([f"{prefix}.post_attention_layernorm.weight"], size)
        self.pre_feedforward_norms = Gains([*before], size, factors=[*before.values()])
        self.post_feedforward_norms = Gains(after, size)
        self.per_layer = (
            PerLayerGate(config, prefix) if config.hidden_size_per_layer_input else None
        )
        self.layer_scalar = Gains([f"{prefix}.layer_scalar"], 1)

    def norm_input(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        """For the first layer that runs."""
        return ctx.add_norm(hidden, None, Norm(self.input_norm.weight[0], None, self._eps))[0]

    def forward(
        self,
        x: Tensor,
        hidden: Tensor,
        own_input: Tensor,
        angles: Angles,
        shared: SharedKV,
        following: Gemma4Layer | None,
        ctx: ForwardContext,
    ) -> tuple[Tensor | None, Tensor]:
        """The `following` layer's normed input, and the hidden state."""
        sandwich = partial(Sandwich, eps=self._eps)
        branches = [self.self_attn(x, angles, shared, ctx)]
        norms = sandwich(self.post_attention_norm.weight, before=self.pre_feedforward_norms.weight)
        inputs, hidden = ctx.sandwich_norm(branches, hidden, norms)

        branches, after = [self.mlp(inputs[0], ctx)], self.post_feedforward_norms.weight
        if self.moe:
            branches.append(self.moe(inputs[1], ctx.needing_outputs(), routed_by=inputs[2]))
        if self.per_layer:
            _, hidden = ctx.sandwich_norm(branches, hidden, sandwich(after))
            branches = [self.per_layer(hidden, own_input, ctx)]
            after = self.per_layer.post_norm.weight
        before = following.input_norm.weight if following else None
        norms = sandwich(after, scale=self.layer_scalar.weight, before=before)
        inputs, hidden = ctx.sandwich_norm(branches, hidden, norms)
        return inputs[0] if following else None, hidden


class Gemma4Model(Decoder):
    """Between stages, the inputs of the remaining layers follow the hidden state."""

    model_types = ("gemma4", "gemma4_text")
    vision_tower = Gemma4VisionTower

    @classmethod
    def supports(cls, raw: dict[str, Any]) -> bool:
        overridden = {key for each in (raw.get("per_layer_config") or {}).values() for key in each}
        rotaries = (raw.get("rope_parameters") or {}).values()
        return (
            raw.get("hidden_activation", "gelu_pytorch_tanh") == "gelu_pytorch_tanh"
            and raw.get("use_bidirectional_attention") != "all"
            and set(raw.get("layer_types") or ()) <= {_FULL, _SLIDING}
            and overridden <= {"head_dim", "num_key_value_heads"}
            and raw.get("num_kv_shared_layers", 0) < raw["num_hidden_layers"]
            # The prefix cache knows of one scaling that depends on the length, not of two.
            and all(
                isinstance(each, dict) and each.get("rope_type") not in ("dynamic", "longrope")
                for each in rotaries
            )
        )

    def __init__(self, config: Any) -> None:
        prefix, text = text_prefix(config), config.get_text_config(decoder=True)
        rotaries = {}
        for kind in dict.fromkeys(text.layer_types):
            head_dim = text.per_layer_config[kind].head_dim
            rotaries[kind] = rotary_spec(text, head_dim, kind)
            if 2 * len(rotaries[kind].frequencies) != head_dim:
                raise ValueError(f"the rotary embedding of {kind} covers only part of a head")
        super().__init__(
            config,
            f"{prefix}.embed_tokens",
            lambda index: Gemma4Layer(text, f"{prefix}.layers.{index}", index),
            RMSNorm(f"{prefix}.norm", text.hidden_size, text.rms_norm_eps),
            rotaries[_FULL],
        )
        self.embed_tokens = ScaledEmbedding(
            f"{prefix}.embed_tokens", text.vocab_size, text.hidden_size, text.hidden_size**0.5
        )
        self._rotary_specs, self._logit_cap = rotaries, text.final_logit_softcapping
        self._input_size = text.hidden_size_per_layer_input or 0
        if self._input_size and text.vocab_size_per_layer_input < text.vocab_size:
            raise ValueError("vocab_size_per_layer_input is less than vocab_size")
        self.embed_per_layer = PerLayerEmbedding(text, prefix) if self._input_size else None
        owners = text.num_hidden_layers - text.num_kv_shared_layers
        latest = {kind: index for index, kind in enumerate(text.layer_types[:owners])}
        self._kv_sources = {
            index: latest[kind] for index, kind in enumerate(text.layer_types) if index >= owners
        }

    def weights(self) -> Iterator[tuple[Place, WeightSpec]]:
        yield from super().weights()
        if self.embed_per_layer:
            yield from ((Outside.FIRST, weight) for weight in weights_of(self.embed_per_layer))

    def cuts(self) -> Mapping[int, int]:
        layers, hidden_size = self.info.num_layers, self.info.hidden_size
        last = min(self._kv_sources.values(), default=layers)
        cuts = (*range(1, last + 1), layers)
        return {cut: hidden_size + (layers - cut) * self._input_size for cut in cuts}

    def unused_tensors(self) -> Set[str]:
        """Checkpoints may have key and value weights for the layers that share another's."""
        unread = {
            f"{prefix}.layers.{index}.self_attn.{name}."
            for prefix in ("model", "model.language_model")
            for index in self._kv_sources
            for name in ("k_proj", "v_proj", "k_norm", "v_norm")
        }
        return super().unused_tensors() | unread

    def scratch(self) -> Scratch:
        specs = [layer.spec for layer in self.attention_layers()]
        qkv = max((spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim for spec in specs)
        # Up to five more norms than Llama's, whose inputs training keeps, as it does copies of
        # the heads, which PyTorch's norm makes in float32.
        norms = 5 * 4 * self.info.hidden_size
        return Scratch(
            per_token=norms, per_trained_token=2 * norms + 4 * qkv, plain_per_trained_token=8 * qkv
        )

    def load(self, layers: range, loader: WeightLoader) -> Iterator[None]:
        specs = self._rotary_specs.items()
        self._rotaries = {kind: Rotary(spec, loader.device) for kind, spec in specs}
        if layers.start:
            self.embed_per_layer = None
        elif self.embed_per_layer:
            load_weights(self.embed_per_layer, loader)
        yield from super().load(layers, loader)

    def forward(self, layers: range, hidden: Tensor | None, ctx: ForwardContext) -> Tensor:
        if layers.start == 0:
            hidden = self.embed(ctx)
            inputs = self.embed_per_layer(hidden, ctx) if self.embed_per_layer else hidden[:, :0]
        else:
            assert hidden is not None
            size = self.info.hidden_size
            hidden, inputs = hidden[:, :size].contiguous(), hidden[:, size:]
        own = [cast(Gemma4Layer, self.layers[str(index)]) for index in layers]
        kinds = dict.fromkeys(layer.kind for layer in own)
        angles = {kind: self._rotaries[kind](ctx.positions, ctx.rotary_lengths) for kind in kinds}
        shared: SharedKV = {}
        x = own[0].norm_input(hidden, ctx)
        for layer, following in zip_longest(own, own[1:]):
            own_input, inputs = inputs[:, : self._input_size], inputs[:, self._input_size :]
            x, hidden = layer(x, hidden, own_input, angles[layer.kind], shared, following, ctx)
        return torch.cat((hidden, inputs), 1) if inputs.shape[1] else hidden

    def logits(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        logits = super().logits(hidden, ctx)
        return ctx.soft_cap(logits, self._logit_cap) if self._logit_cap else logits
