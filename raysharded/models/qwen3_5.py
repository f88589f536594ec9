"""Qwen3.5 and its mixture: Gated DeltaNet layers, with gated attention in every few."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from raysharded.layers.attention import Attention, QKNorm, RotaryAttention
from raysharded.layers.caches import Paged
from raysharded.layers.context import Angles, ForwardContext
from raysharded.layers.gated_delta import HEAD_SIZES, MAX_TAPS, GatedDeltaNet
from raysharded.layers.linear import Linear, linear
from raysharded.layers.mlp import GatedMLP
from raysharded.layers.moe import FusedMoE
from raysharded.layers.norm import ZeroCenteredRMSNorm
from raysharded.layers.rotary import RotarySpec
from raysharded.layers.router import Router, RoutingRule
from raysharded.layers.weights import LinearSpec
from raysharded.models.config import partial_rotary
from raysharded.models.decoder import Decoder, text_prefix
from raysharded.models.interface import Scratch
from raysharded.models.mtp import MtpInput, MtpModel
from raysharded.models.qwen_vision import QwenVisionTower

MTP_ROOT = "mtp"


class GatedAttention(RotaryAttention):
    """`q_proj` also gives a gate for each output."""

    def __init__(self, config: Any, prefix: str) -> None:
        spec = Paged(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
        queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        _, order = partial_rotary(config)
        qkv = LinearSpec(
            names=(f"{prefix}.q_proj", f"{prefix}.k_proj", f"{prefix}.v_proj"),
            parts=(2 * queries, keys, keys),
            inputs=config.hidden_size,
            bias=config.attention_bias,
            row_orders=(replace(order, gated=True), order, None),
        )
        o_proj = linear(f"{prefix}.o_proj", config.hidden_size, queries, config.attention_bias)
        names, eps = (f"{prefix}.q_norm", f"{prefix}.k_norm"), config.rms_norm_eps
        qk_norm = QKNorm(*names, spec.head_dim, eps, order, zero_centered=True)
        super().__init__(spec, Linear(qkv), o_proj, qk_norm)

    def forward(self, x: Tensor, angles: Angles, ctx: ForwardContext) -> Tensor:
        assert self.qk_norm is not None
        heads = self.qkv_proj(x, ctx).view(len(x), -1, self.spec.head_dim)
        gates, qkv = heads.tensor_split([self.spec.num_heads], dim=1)
        x = ctx.rotary_attention(self, qkv, angles, self.qk_norm.norm)
        return self.o_proj((x * gates.sigmoid()).flatten(1), ctx)


def gated_delta_net(config: Any, prefix: str, gate_is_silu: bool = True) -> GatedDeltaNet:
    return GatedDeltaNet(
        prefix,
        config.hidden_size,
        num_key_heads=config.linear_num_key_heads,
        num_value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        eps=config.rms_norm_eps,
        gate_is_silu=gate_is_silu,
    )


def feed_forward(config: Any, prefix: str) -> nn.Module:
    hidden_size = config.hidden_size
    if not hasattr(type(config), "num_experts"):
        return GatedMLP(prefix, hidden_size, config.intermediate_size)
    renormalize = not hasattr(type(config), "norm_topk_prob") or config.norm_topk_prob
    rule = RoutingRule(config.num_experts, config.num_experts_per_tok, renormalize=renormalize)
    shared_width = config.shared_expert_intermediate_size
    return FusedMoE(
        prefix,
        Router(f"{prefix}.gate", hidden_size, rule),
        config.moe_intermediate_size,
        shared_expert=GatedMLP(f"{prefix}.shared_expert", hidden_size, shared_width),
        shared_expert_gate=f"{prefix}.shared_expert_gate",
    )


class Qwen3_5Layer(nn.Module):
    def __init__(self, config: Any, root: str, index: int) -> None:
        super().__init__()
        prefix = f"{root}.layers.{index}"
        norm = partial(ZeroCenteredRMSNorm, size=config.hidden_size, eps=config.rms_norm_eps)
        self.input_layernorm = norm(f"{prefix}.input_layernorm")
        self.mixer: nn.Module
        if root != MTP_ROOT and config.layer_types[index] == "linear_attention":
            self.mixer = gated_delta_net(config, f"{prefix}.linear_attn")
        else:
            self.mixer = GatedAttention(config, f"{prefix}.self_attn")
        self.post_attention_layernorm = norm(f"{prefix}.post_attention_layernorm")
        self.mlp = feed_forward(config, f"{prefix}.mlp")

    def forward(
        self, x: Tensor, residual: Tensor | None, angles: Angles, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor | None]:
        x, residual = self.input_layernorm(x, residual, ctx)
        x = self.mixer(x, angles, ctx) if isinstance(self.mixer, Attention) else self.mixer(x, ctx)
        x, residual = self.post_attention_layernorm(x, residual, ctx)
        return self.mlp(x, ctx), residual


class Qwen3_5Model(Decoder):
    model_types: ClassVar[tuple[str, ...]] = (
        *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    )
    vision_tower = QwenVisionTower

    @classmethod
    def supports(cls, raw: dict[str, Any]) -> bool:
        return has_kernels_for(raw) and {*(raw.get("layer_types") or ())} <= {
            *("linear_attention", "full_attention")
        }

    def __init__(self, config: Any) -> None:
        text, root = config.get_text_config(decoder=True), text_prefix(config)
        super().__init__(
            config,
            f"{root}.embed_tokens",
            partial(Qwen3_5Layer, text, root),
            ZeroCenteredRMSNorm(f"{root}.norm", text.hidden_size, text.rms_norm_eps),
            rotary=mrope(text),
        )

    def make_mtp(self, config: Any) -> MtpModel:
        norm = partial(ZeroCenteredRMSNorm, size=config.hidden_size, eps=config.rms_norm_eps)
        inputs = MtpInput(
            norm,
            config.hidden_size,
            embedding_norm="mtp.pre_fc_norm_embedding",
            hidden_norm="mtp.pre_fc_norm_hidden",
            projection="mtp.fc",
        )
        return MtpModel(self, inputs, Qwen3_5Layer(config, MTP_ROOT, 0), norm("mtp.norm"))

    def scratch(self) -> Scratch:
        return with_mixer_scratch(self, super().scratch())


def mrope(config: Any) -> RotarySpec:
    """The pairs take turns among the three axes, until the row's and the column's are used up."""
    spec, _ = partial_rotary(config)
    sections = config.rope_parameters.get("mrope_section") or (11, 11, 10)
    pairs = range(len(spec.frequencies))
    return replace(spec, axes=tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in pairs))


def has_kernels_for(raw: dict[str, Any]) -> bool:
    sizes = (raw.get(f"linear_{part}_head_dim", 128) for part in ("key", "value"))
    return (
        raw.get("hidden_act", "silu") in ("silu", "swish")
        and all(size in HEAD_SIZES for size in sizes)
        and raw.get("linear_conv_kernel_dim", 4) in range(2, MAX_TAPS + 1)
    )


def with_mixer_scratch(model: nn.Module, attention: Scratch) -> Scratch:
    """The larger of a delta rule's and an attention's, which keeps both factors of its gating."""
    modules = [*model.modules()]
    gated = (x.o_proj.spec.inputs for x in modules if isinstance(x, GatedAttention))
    kept = attention.per_trained_token + 2 * 2 * max(gated, default=0)
    deltas = (
        Scratch(**x.scratch_bytes()._asdict()) for x in modules if isinstance(x, GatedDeltaNet)
    )
    mixers = (attention._replace(per_trained_token=kept), *deltas)
    return Scratch(*map(max, zip(*mixers, strict=True)))
