"""Qwen4 and its mixtures: Qwen3.5's blocks on several residual streams, with sparse attention, and
in the mixtures an n-gram table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raysharded.kernels.interface import BLOCK_TOKENS
from raysharded.layers.causal_conv import CausalConv
from raysharded.layers.context import Angles, ForwardContext
from raysharded.layers.hyper_connection import HyperConnection, StreamNorm, Streams
from raysharded.layers.indexer import Indexer
from raysharded.layers.linear import linear
from raysharded.layers.ngram_embedding import NgramEmbedding, primes_from
from raysharded.layers.norm import ZeroCenteredRMSNorm
from raysharded.layers.rotary import Rotary, RotarySpec
from raysharded.layers.weights import WeightLoader
from raysharded.models.config import partial_rotary
from raysharded.models.decoder import Decoder, text_prefix
from raysharded.models.interface import Scratch
from raysharded.models.mtp import MtpModel
from raysharded.models.qwen3_5 import (
    MTP_ROOT,
    GatedAttention,
    feed_forward,
    gated_delta_net,
    has_kernels_for,
    mrope,
    with_mixer_scratch,
)
from raysharded.models.qwen_vision import QwenVisionTower

_MAX_TABLE_ROWS, _MAX_HASHES = 2**30, 256
_MASK_BYTES = 12


def _hyper_connection(config: Any, prefix: str, injects: bool = True) -> HyperConnection:
    sizes = (config.hc_count, config.hidden_size, config.hc_lowrank)
    return HyperConnection(prefix, *sizes, config.rms_norm_eps, injects)


class NgramBlock(nn.Module):
    """Adds a token's n-gram embedding to each stream, as far as it agrees with that stream."""

    def __init__(self, config: Any, prefix: str, ordinal: int) -> None:
        super().__init__()
        hashes = (config.ngram_size - 1) * config.heads_per_ngram
        if config.ngram_vocab_size_base > _MAX_TABLE_ROWS or hashes > _MAX_HASHES:
            raise ValueError("its n-gram table is too large")
        rows = sum(primes_from(config.ngram_vocab_size_base, ordinal * hashes, hashes))
        ends = config.eos_token_id
        self.embedding = NgramEmbedding(
            f"{prefix}.ple_embedding",
            rows=rows + -rows % config.make_ngram_vocab_size_divisible_by,
            width=config.ple_embed_dim,
            longest=config.ngram_size,
            heads=config.heads_per_ngram,
            end_token=ends[0] if isinstance(ends, list) else ends,
        )
        count, hidden_size = config.hc_count, config.hidden_size
        self.key_proj = linear(f"{prefix}.key_proj", count * hidden_size, config.ple_embed_dim)
        self.value_proj = linear(f"{prefix}.value_proj", hidden_size, config.ple_embed_dim)
        self.norm_key, self.norm_query, self.norm_conv = (
            StreamNorm(f"{prefix}.norm_{name}", count, hidden_size, config.rms_norm_eps)
            for name in ("key", "query", "conv")
        )
        self.conv = CausalConv(
            f"{prefix}.conv1d", count * hidden_size, config.ple_conv_kernel_size, config.ngram_size
        )

    def forward(self, streams: Streams, ctx: ForwardContext) -> Streams:
        embedded = self.embedding(ctx)
        value = self.value_proj(embedded, ctx)[:, None]
        key, _ = self.norm_key(Streams(self.key_proj(embedded, ctx)), ctx)
        query, total = self.norm_query(streams, ctx)
        products = (key * query).view(len(key), -1, value.shape[2])
        score = products.sum(2, keepdim=True, dtype=torch.float32) * value.shape[2] ** -0.5
        gate = (score.abs().clamp(min=1e-6).sqrt() * score.sign()).sigmoid()
        gated = (gate.to(value.dtype) * value).flatten(1)
        return Streams(total + (gated + self.conv(self.norm_conv(Streams(gated), ctx)[0], ctx)))


class Qwen4Layer(nn.Module):
    def __init__(self, config: Any, root: str, index: int) -> None:
        super().__init__()
        prefix, is_mtp = f"{root}.layers.{index}", root == MTP_ROOT
        tables = config.ple_layer_ids if hasattr(type(config), "ple_layer_ids") else []
        self.ple = self.indexer = None
        if index + 1 in tables and not is_mtp:
            self.ple = NgramBlock(config, f"{prefix}.ple", tables.index(index + 1))
        self.attn_hyper_connection = _hyper_connection(config, f"{prefix}.attn_hyper_connection")
        self.mixer: nn.Module
        if config.layer_types[index] == "linear_attention" and not is_mtp:
            is_silu = config.output_gate_type != "sigmoid"
            self.mixer = gated_delta_net(config, f"{prefix}.linear_attn", is_silu)
        else:
            self.indexer = Indexer(
                f"{prefix}.self_attn.indexer",
                config.hidden_size,
                num_heads=config.indexer_n_heads,
                order=replace(partial_rotary(config)[1], head_dim=config.indexer_head_dim),
                group_size=config.indexer_compress_ratio,
                budget=config.indexer_budget,
                eps=config.rms_norm_eps,
                is_mtp=is_mtp,
            )
            self.mixer = GatedAttention(config, f"{prefix}.self_attn")
        self.mlp_hyper_connection = _hyper_connection(config, f"{prefix}.mlp_hyper_connection")
        self.mlp = feed_forward(config, f"{prefix}.mlp")

    def forward(
        self, streams: Streams, angles: Angles, index_angles: Angles, ctx: ForwardContext
    ) -> Streams:
        x, streams = self.attn_hyper_connection(
            self.ple(streams, ctx) if self.ple else streams, ctx
        )
        if self.indexer:
            x = self.mixer(x, angles, self.indexer(x, index_angles, ctx))
        else:
            x = self.mixer(x, ctx)
        x, streams = self.mlp_hyper_connection(streams._replace(update=x), ctx)
        return streams._replace(update=self.mlp(x, ctx.needing_outputs()))


class _Rotaries:
    """Attention's, and the indexer's."""

    def __init__(self, spec: RotarySpec, config: Any, device: torch.device) -> None:
        still_pairs = config.indexer_head_dim // 2 - len(spec.frequencies)
        self._attention = Rotary(spec, device)
        self._indexer = Rotary(replace(spec, still_pairs=still_pairs), device)
        self._lookback = config.indexer_compress_ratio - 1

    def __call__(self, ctx: ForwardContext) -> tuple[Angles, Angles]:
        positions, group_starts = ctx.rope_positions(), ctx.rope_positions(self._lookback)
        return (
            self._attention(positions, ctx.rotary_lengths),
            self._indexer(torch.cat((positions, group_starts)), ctx.rotary_lengths),
        )


class Qwen4MtpInput(nn.Module):
    """Each stream is projected by itself, and gets the embedding's projection added."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        size, eps = config.hidden_size, config.rms_norm_eps
        self.embedding_norm = ZeroCenteredRMSNorm("mtp.pre_fc_norm_embedding", size, eps)
        self.hidden_norm = StreamNorm("mtp.pre_fc_norm_hidden", config.hc_count, size, eps)
        self.fc_embedding = linear("mtp.fc_embedding", size, size)
        self.fc_hidden = linear("mtp.fc_hidden", size, size)

    def forward(self, embeddings: Tensor, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        tokens, size = embeddings.shape
        added = self.fc_embedding(self.embedding_norm(embeddings, None, ctx)[0], ctx)
        streams = self.fc_hidden(self.hidden_norm(Streams(hidden), ctx)[0].view(-1, size), ctx)
        return (streams.view(tokens, -1, size) + added[:, None]).flatten(1)


class Qwen4Mtp(MtpModel):
    def __init__(self, target: Qwen4Model, config: Any) -> None:
        mixer = _hyper_connection(config, "mtp.hyper_connection_mixer", injects=False)
        super().__init__(target, Qwen4MtpInput(config), Qwen4Layer(config, MTP_ROOT, 0), mixer)
        self._config = config

    def load(self, layers: range, loader: WeightLoader) -> Iterator[None]:
        self._rotaries = _Rotaries(self.info.rotary, self._config, loader.device)
        return super().load(layers, loader)

    def forward(self, layers: range, hidden: Tensor | None, ctx: ForwardContext) -> Tensor:
        streams = Streams(self.inputs(self.embed_tokens(ctx), hidden, ctx))
        return self.layer(streams, *self._rotaries(ctx), ctx).total()

    def mtp_input(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        return hidden

    def logits(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        return self.lm_head(self.norm(Streams(hidden), ctx)[0], ctx)


class Qwen4Model(Decoder):
    model_types = (
        *("qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text", "qwen4_exp", "qwen4_exp_text"),
    )
    vision_tower = QwenVisionTower

    @classmethod
    def supports(cls, raw: dict[str, Any]) -> bool:
        rotary = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
        reach = (raw.get("ple_conv_kernel_size", 4) - 1) * raw.get("ngram_size", 3)
        return (
            has_kernels_for(raw)
            and raw.get("indexer_compress_ratio", 4) in (2, 4, 8, 16)
            and raw.get("indexer_head_dim", 256) in (16, 32, 64, 128, 256)
            and (raw.get("indexer_n_heads") or 1) <= 64
            and 0 < reach <= BLOCK_TOKENS
            and rotary.get("rope_type") not in ("dynamic", "longrope", "proportional")
        )

    def __init__(self, config: Any) -> None:
        text, root = config.get_text_config(decoder=True), text_prefix(config)
        if text.indexer_budget is None:
            raise ValueError("it states no indexer_budget")
        super().__init__(
            config,
            f"{root}.embed_tokens",
            partial(Qwen4Layer, text, root),
            _hyper_connection(text, f"{root}.hyper_connection_mixer", injects=False),
            rotary=mrope(text),
        )
        self._config = text
        # An indexer's key rotates like the first token of its group.
        self.rope_lookback = text.indexer_compress_ratio - 1

    def make_mtp(self, config: Any) -> MtpModel:
        return Qwen4Mtp(self, config)

    def cuts(self) -> Mapping[int, int]:
        return {cut: self._config.hc_count * width for cut, width in super().cuts().items()}

    def scratch(self) -> Scratch:
        scratches = [each.scratch_bytes() for each in self.indexers()]
        per_token, per_key, per_stage = max(scratches, default=(0, 0, 0))
        choosing = max((each.trained_bytes() for each in self.indexers()), default=0)
        base = with_mixer_scratch(self, super().scratch())
        # PyTorch's norms and convolution work on float32 copies of the streams.
        streams = 4 * self._config.hc_count * self._config.hidden_size
        fetched = 4 * sum(each.width for each in self.ngram_embeddings())
        return base._replace(
            per_token=base.per_token + per_token + 3 * streams + fetched,
            per_trained_token=base.per_trained_token + per_key + choosing + 20 * streams,
            per_key=per_key,
            per_trained_score=1,  # A byte for each group of keys.
            plain_per_trained_score=_MASK_BYTES,
            per_stage=base.per_stage + per_stage,
        )

    def load(self, layers: range, loader: WeightLoader) -> Iterator[None]:
        self._rotaries = _Rotaries(self.info.rotary, self._config, loader.device)
        return super().load(layers, loader)

    def forward(self, layers: range, hidden: Tensor | None, ctx: ForwardContext) -> Tensor:
        if hidden is None or layers.start == 0:
            hidden = self.embed(ctx).repeat(1, self._config.hc_count)
        (angles, index_angles), streams = self._rotaries(ctx), Streams(hidden)
        for index in layers:
            streams = self.layers[str(index)](streams, angles, index_angles, ctx)
        return streams.total()

    def mtp_input(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        return hidden

    def logits(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        return self.lm_head(self.norm(Streams(hidden), ctx)[0], ctx)
