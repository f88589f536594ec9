"""The vision tower of Qwen3.5 and Qwen4."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, interpolate, layer_norm

from raysharded.kernels.reference.attention import rotate_in_place
from raysharded.layers.weights import TensorSpec, WeightedModule, WeightLoader, WeightSpec
from raysharded.models.vision import (
    Affine,
    VisionTower,
    attention_bytes_per_thread,
    patch_attention,
    squares,
)
from raysharded.tokenization.images import ImageFormat

_ROOT = "model.visual"
_GELUS = {"gelu_pytorch_tanh": "tanh", "gelu_new": "tanh", "gelu": "none"}
_MAX_DEPTH = 256
_PATCHES_AT_ONCE = 4096
"""In all but attention, which bounds the memory of a large image."""


class LayerNorm(Affine):
    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight.shape, self.weight, self.bias, eps=1e-6)


class PositionTable(WeightedModule):
    """A square grid of learned positions, which is stretched over each image."""

    def __init__(self, count: int, hidden_size: int) -> None:
        super().__init__()
        self.spec = TensorSpec(f"{_ROOT}.pos_embed.weight", (count, hidden_size))

    def weights(self) -> list[WeightSpec]:
        return [self.spec]

    def load(self, loader: WeightLoader) -> None:
        self._table = loader.tensor(self.spec)

    def forward(self, rows: int, columns: int) -> Tensor:
        """[rows, columns, hidden size]"""
        side = math.isqrt(len(self._table))
        square = self._table[: side**2].float().view(1, side, side, -1).permute(0, 3, 1, 2)
        stretched = interpolate(square, (rows, columns), mode="bilinear", align_corners=True)
        return stretched[0].permute(1, 2, 0).to(self._table.dtype)


class VisionBlock(nn.Module):
    def __init__(self, config: Any, prefix: str) -> None:
        super().__init__()
        size, width = config.hidden_size, config.intermediate_size
        self._heads, self._gelu = config.num_heads, _GELUS[config.hidden_act]
        self.norm1, self.norm2 = (LayerNorm(f"{prefix}.norm{i}", size) for i in (1, 2))
        self.qkv = Affine(f"{prefix}.attn.qkv", 3 * size, size)
        self.proj = Affine(f"{prefix}.attn.proj", size, size)
        self.fc1 = Affine(f"{prefix}.mlp.linear_fc1", width, size)
        self.fc2 = Affine(f"{prefix}.mlp.linear_fc2", size, width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        """It updates `x` in place."""
        qkv = self.qkv(self.norm1(x)).view(len(x), 3, self._heads, -1)
        chunks = (each.split(_PATCHES_AT_ONCE) for each in (qkv[:, :2], cos, sin))
        for own in zip(*chunks, strict=True):
            rotate_in_place(*own)
        x += self.proj(patch_attention(*qkv.unbind(1)))
        del qkv, chunks, own
        for rows in x.split(_PATCHES_AT_ONCE):
            rows += self.fc2(gelu(self.fc1(self.norm2(rows)), approximate=self._gelu))


class QwenVisionTower(VisionTower):
    """A ViT at the image's own size. Each square of neighbouring patches is merged into a token."""

    prefixes = (f"{_ROOT}.",)

    def __init__(self, config: Any, image_format: ImageFormat) -> None:
        super().__init__(image_format)
        text, config = config.text_config, config.vision_config
        _check(config, text)
        self._size, self._width = size, _ = config.hidden_size, config.intermediate_size
        self._patch, self._merge = patch, merge = config.patch_size, config.spatial_merge_size
        self._frames, self._outputs = config.temporal_patch_size, config.out_hidden_size
        self._head_dim, self._theta = size // config.num_heads, config.rope_parameters["rope_theta"]
        self.grid_side, merged = patch * merge, size * merge**2
        self.patch_embed = Affine(f"{_ROOT}.patch_embed.proj", size, 3, self._frames, patch, patch)
        self.pos_embed = PositionTable(config.num_position_embeddings, size)
        self.blocks = nn.ModuleList(
            VisionBlock(config, f"{_ROOT}.blocks.{index}") for index in range(config.depth)
        )
        self.merger_norm = LayerNorm(f"{_ROOT}.merger.norm", size)
        self.merger_fc1 = Affine(f"{_ROOT}.merger.linear_fc1", merged, merged)
        self.merger_fc2 = Affine(f"{_ROOT}.merger.linear_fc2", self._outputs, merged)

    def scratch_bytes(self, tokens: int, itemsize: int, cpu_threads: int) -> int:
        patches, values, size = tokens * self._merge**2, 3 * self._patch**2, self._size
        # Before the blocks: the pixels in float32, then the patches and the positions.
        cutting = values * (4 + (1 + self._frames) * itemsize) + size * (4 + 3 * itemsize)
        attending = 7 * size * itemsize + 8 * self._head_dim
        chunk = min(patches, _PATCHES_AT_ONCE) * max(16 * size, 2 * self._width * itemsize)
        table = 8 * math.prod(self.pos_embed.spec.shape)
        output = tokens * self._outputs * itemsize
        tiles = cpu_threads * attention_bytes_per_thread(patches, self._head_dim, itemsize)
        return patches * (values + max(cutting, attending)) + max(chunk, table, tiles) + output

    def forward(self, pixels: Tensor) -> Tensor:
        rows, columns = (length // self._patch for length in pixels.shape[:2])
        x = self.patch_embed(self._patches(pixels))
        x += self._in_merge_order(self.pos_embed(rows, columns))
        cos, sin = self._angles(rows, columns, pixels.device)
        for block in self.blocks:
            block(x, cos, sin)
        x = self.merger_norm(x).view(-1, self._size * self._merge**2)
        return self.merger_fc2(gelu(self.merger_fc1(x)))

    def _patches(self, pixels: Tensor) -> Tensor:
        """Each has its channels, frames, rows and columns. All frames are the image."""
        x = self.normalize(pixels).to(self.patch_embed.weight.dtype)
        x = self._in_merge_order(squares(x, self._patch).movedim(4, 2))
        return x[:, :, None].expand(-1, -1, self._frames, -1, -1).flatten(1)

    def _in_merge_order(self, grid: Tensor) -> Tensor:
        """From [rows, columns, ...] to [patches, ...], with each token's patches together."""
        return squares(grid, self._merge).flatten(0, 3)

    def _angles(self, rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Half of a head's pairs rotate by the patch's row, and half by its column."""
        axes = (torch.arange(length, device=device) for length in (rows, columns))
        places = self._in_merge_order(torch.stack(torch.meshgrid(*axes, indexing="ij"), -1))
        pairs = self._head_dim // 4
        frequencies = self._theta ** (torch.arange(pairs, device=device) / -pairs)
        angles = (places[..., None] * frequencies).view(len(places), 1, 1, -1)
        return angles.cos(), angles.sin()


def _check(config: Any, text: Any) -> None:
    if config.hidden_act not in _GELUS:
        raise ValueError(f"its hidden_act {config.hidden_act!r:.40} is not supported")
    if config.rope_parameters["rope_type"] != "axial":
        raise ValueError("its rope_type is not axial")
    if not 0 < config.depth <= _MAX_DEPTH:
        raise ValueError(f"its depth of {config.depth} is out of range")
    if config.num_heads < 1 or config.hidden_size % (4 * config.num_heads):
        raise ValueError(f"its width of {config.hidden_size} cannot have {config.num_heads} heads")
    if config.out_hidden_size != text.hidden_size:
        raise ValueError(
            f"its out_hidden_size is {config.out_hidden_size}, and not the model's "
            f"{text.hidden_size}"
        )
    if (kind := text.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
        raise ValueError(f"images are not supported with the rope_type {kind}")
