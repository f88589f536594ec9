"""What the loader, the planner and the first stage ask of a vision tower."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

from raysharded.layers.weights import (
    TensorSpec,
    WeightedModule,
    WeightLoader,
    WeightSpec,
    weights_of,
)
from raysharded.tokenization.images import ImageFormat

# cuDNN would compile a kernel for each size of image.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class VisionTower(nn.Module, ABC):
    """Turns an image into its tokens' embeddings. Like a model, it is built without weights.

    It declares only `TensorSpec`s, so it is held dense, and neither `--quantize` nor an adapter
    changes it.
    """

    prefixes: ClassVar[tuple[str, ...]]
    """How the names of its tensors begin."""
    bidirectional: bool = False
    """Whether an image's tokens see each other both ways, in the layers with a sliding window."""
    grid_side: int | None = None
    """For M-RoPE, which places a token by its row and column: the pixels along a token's side."""

    def __init__(self, image_format: ImageFormat) -> None:
        super().__init__()
        self.image_format = image_format

    def tensors(self) -> list[TensorSpec]:
        return [each for each in weights_of(self) if isinstance(each, TensorSpec)]

    def normalize(self, pixels: Tensor) -> Tensor:
        """In float32, with the channels last."""
        mean, std = torch.tensor((self.image_format.mean, self.image_format.std)).to(pixels.device)
        return pixels.float().div_(255).sub_(mean).div_(std)

    @abstractmethod
    def scratch_bytes(self, tokens: int, itemsize: int, cpu_threads: int) -> int:
        """The most that `forward` holds for an image of that many tokens, its input and its output
        included. `itemsize` is that of the activations. `cpu_threads` is 0 on a GPU."""

    @abstractmethod
    def forward(self, pixels: Tensor) -> Tensor:
        """From uint8 [height, width, 3] to [tokens, the language model's hidden size]."""


class BuildTower(Protocol):
    def __call__(self, config: Any, image_format: ImageFormat) -> VisionTower:
        """From transformers' multimodal config. Raises ValueError for what it does not support."""


class Affine(WeightedModule):
    """A tower's weight and bias: those of a linear, which `forward` applies, or of a norm."""

    def __init__(self, name: str, *shape: int, bias: bool = True) -> None:
        super().__init__()
        self._specs = [TensorSpec(f"{name}.weight", shape), TensorSpec(f"{name}.bias", shape[:1])]
        del self._specs[1 + bias :]

    def weights(self) -> list[WeightSpec]:
        return [*self._specs]

    def load(self, loader: WeightLoader) -> None:
        self.weight, *bias = map(loader.tensor, self._specs)
        self.bias = bias[0] if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.flatten(1), self.bias)


def squares(grid: Tensor, side: int) -> Tensor:
    """A view of [height, width, ...] as [rows, columns, side, side, ...]."""
    return grid.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2)


def attention_bytes_per_thread(patches: int, head_dim: int, itemsize: int) -> int:
    """PyTorch's CPU attention gives each thread the scores and the output of one tile."""
    queries, keys = 256 if patches >= 768 else 64, min(patches, 512)
    in_float32 = 4 * queries * (keys + head_dim + 2)
    # In 16 bits it also keeps the rounded scores, and with AMX the transposed keys.
    return in_float32 + (itemsize < 4) * itemsize * keys * (queries + head_dim)


def patch_attention(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float | None = None
) -> Tensor:
    """Every patch sees every other. From [patches, heads, head size] to [patches, width]."""
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    with sdpa_kernel(_BACKENDS):
        out = scaled_dot_product_attention(q, k, v, scale=scale)
    return out[0].transpose(0, 1).flatten(1)
