"""Gemma 4's vision tower, and its projection into the language model.

The large models' features exceed float16's range until they are standardized. So the residual
stream, the norms and the pooling are in float32, whatever the activations' dtype.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, rms_norm

from raysharded.kernels.reference.attention import rotate_in_place
from raysharded.layers.context import Angles
from raysharded.layers.weights import TensorSpec, WeightedModule, WeightLoader, WeightSpec
from raysharded.models.vision import (
    Affine,
    VisionTower,
    attention_bytes_per_thread,
    patch_attention,
    squares,
)
from raysharded.tokenization.images import ImageFormat

_TOWER, _EMBEDDER = "model.vision_tower", "model.embed_vision"


def _norm(x: Tensor, eps: float, weight: Tensor | None = None) -> Tensor:
    return rms_norm(x.float(), x.shape[-1:], weight, eps)


class Gemma4VisionNorm(WeightedModule):
    def __init__(self, name: str, size: int, eps: float) -> None:
        super().__init__()
        self._spec, self._eps = TensorSpec(f"{name}.weight", (size,), torch.float32), eps

    def weights(self) -> list[WeightSpec]:
        return [self._spec]

    def load(self, loader: WeightLoader) -> None:
        self._weight = loader.tensor(self._spec)

    def forward(self, x: Tensor) -> Tensor:
        return _norm(x, self._eps, self._weight)


class ClippedLinear(WeightedModule):
    """The small models clamp each linear's input and output to ranges in the checkpoint."""

    def __init__(self, name: str, outputs: int, inputs: int, clipped: bool) -> None:
        super().__init__()
        self.linear = Affine(f"{name}.linear", outputs, inputs, bias=False)
        bounds = ("input_min", "input_max", "output_min", "output_max") if clipped else ()
        self._specs = [TensorSpec(f"{name}.{bound}", ()) for bound in bounds]

    def weights(self) -> list[WeightSpec]:
        return [*self._specs]

    def load(self, loader: WeightLoader) -> None:
        self._bounds = [float(loader.tensor(spec)) for spec in self._specs]

    def forward(self, x: Tensor) -> Tensor:
        if not self._bounds:
            return self.linear(x)
        input_min, input_max, output_min, output_max = self._bounds
        return self.linear(x.clamp(input_min, input_max)).clamp_(output_min, output_max)


class Gemma4VisionAttention(nn.Module):
    def __init__(self, config: Any, prefix: str) -> None:
        super().__init__()
        self._head_dim, self._eps = config.head_dim, config.rms_norm_eps
        size, clipped = config.hidden_size, config.use_clipped_linears
        width = config.num_attention_heads * config.head_dim
        self.q_proj, self.k_proj, self.v_proj = (
            ClippedLinear(f"{prefix}.{part}_proj", width, size, clipped) for part in "qkv"
        )
        self.o_proj = ClippedLinear(f"{prefix}.o_proj", size, width, clipped)
        self.q_norm, self.k_norm = (
            Gemma4VisionNorm(f"{prefix}.{part}_norm", self._head_dim, self._eps) for part in "qk"
        )

    def forward(self, x: Tensor, angles: Angles) -> Tensor:
        heads = (len(x), -1, self._head_dim)
        queries = _rotate(self.q_norm(self.q_proj(x).view(heads)), angles).to(x.dtype)
        keys = _rotate(self.k_norm(self.k_proj(x).view(heads)), angles).to(x.dtype)
        values = _norm(self.v_proj(x).view(heads), self._eps).to(x.dtype)
        return self.o_proj(patch_attention(queries, keys, values, scale=1.0))


def _rotate(x: Tensor, angles: Angles) -> Tensor:
    """The first half of each head by the patch's column, and the second by its row."""
    rotate_in_place(x.unflatten(-1, (2, -1)), *angles)
    return x


class Gemma4VisionMLP(nn.Module):
    def __init__(self, config: Any, prefix: str) -> None:
        super().__init__()
        size, width = config.hidden_size, config.intermediate_size
        clipped = config.use_clipped_linears
        self.gate_proj = ClippedLinear(f"{prefix}.gate_proj", width, size, clipped)
        self.up_proj = ClippedLinear(f"{prefix}.up_proj", width, size, clipped)
        self.down_proj = ClippedLinear(f"{prefix}.down_proj", size, width, clipped)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(gelu(self.gate_proj(x), approximate="tanh").mul_(self.up_proj(x)))


class Gemma4VisionLayer(nn.Module):
    def __init__(self, config: Any, prefix: str) -> None:
        super().__init__()
        self.self_attn = Gemma4VisionAttention(config, f"{prefix}.self_attn")
        self.mlp = Gemma4VisionMLP(config, f"{prefix}.mlp")
        self.pre_attention, self.post_attention, self.pre_mlp, self.post_mlp = (
            Gemma4VisionNorm(f"{prefix}.{name}_layernorm", config.hidden_size, config.rms_norm_eps)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def forward(self, hidden: Tensor, angles: Angles, dtype: torch.dtype) -> None:
        """It adds to `hidden`."""
        hidden += self.post_attention(self.self_attn(self.pre_attention(hidden).to(dtype), angles))
        hidden += self.post_mlp(self.mlp(self.pre_mlp(hidden).to(dtype)))


class Gemma4PatchEmbedder(WeightedModule):
    def __init__(self, config: Any, prefix: str) -> None:
        super().__init__()
        self._side, size = config.patch_size, config.hidden_size
        self.input_proj = Affine(f"{prefix}.input_proj", size, 3 * self._side**2, bias=False)
        shape = (2, config.position_embedding_size, size)
        self._spec = TensorSpec(f"{prefix}.position_embedding_table", shape)

    def weights(self) -> list[WeightSpec]:
        return [self._spec]

    def load(self, loader: WeightLoader) -> None:
        self._by_column, self._by_row = loader.tensor(self._spec)

    def forward(self, image: Tensor) -> Tensor:
        """From values between 0 and 1, which it overwrites, to [rows, columns, hidden size]."""
        image = image.sub_(0.5).mul_(2).to(self.input_proj.weight.dtype)
        hidden = self.input_proj(squares(image, self._side).flatten(2)).float()
        rows, columns, _ = hidden.shape
        return hidden.add_(self._by_column[:columns]).add_(self._by_row[:rows, None])


class Gemma4Pooler(WeightedModule):
    """A token is the mean of a square of patches."""

    def __init__(self, config: Any, prefix: str) -> None:
        super().__init__()
        self._side, shape = config.pooling_kernel_size, (config.hidden_size,)
        names = ("std_bias", "std_scale") if config.standardize else ()
        self._specs = [TensorSpec(f"{prefix}.{name}", shape, torch.float32) for name in names]

    def weights(self) -> list[WeightSpec]:
        return [*self._specs]

    def load(self, loader: WeightLoader) -> None:
        self._standardization = [*map(loader.tensor, self._specs)]

    def forward(self, grid: Tensor) -> Tensor:
        x = squares(grid, self._side).mean((2, 3)).flatten(0, 1).mul_(grid.shape[2] ** 0.5)
        if self._standardization:
            bias, scale = self._standardization
            x.sub_(bias).mul_(scale)
        return x


class Gemma4VisionTower(VisionTower):
    prefixes = (f"{_TOWER}.", f"{_EMBEDDER}.")

    def __init__(self, config: Any, image_format: ImageFormat) -> None:
        super().__init__(image_format)
        text, vision = config.text_config, config.vision_config
        _check(vision, image_format.max_tokens)
        if text.hidden_size_per_layer_input and text.pad_token_id not in range(text.vocab_size):
            raise ValueError(f"images need a pad_token_id, and {text.pad_token_id} is no token")
        self.bidirectional = text.use_bidirectional_attention == "vision"
        self.patch_embedder = Gemma4PatchEmbedder(vision, f"{_TOWER}.patch_embedder")
        self.layers = nn.ModuleList(
            Gemma4VisionLayer(vision, f"{_TOWER}.encoder.layers.{index}")
            for index in range(vision.num_hidden_layers)
        )
        self.pooler = Gemma4Pooler(vision, _TOWER)
        self.projection = Affine(
            f"{_EMBEDDER}.embedding_projection", text.hidden_size, vision.hidden_size, bias=False
        )
        self._eps, self._head_dim = vision.rms_norm_eps, vision.head_dim
        self._rope_theta = vision.rope_parameters["rope_theta"]
        self._patches_per_token, self._output_size = vision.pooling_kernel_size**2, text.hidden_size
        self._patch_values, self._mlp_width = 3 * vision.patch_size**2, vision.intermediate_size
        self._width = max(vision.hidden_size, vision.num_attention_heads * vision.head_dim)

    def scratch_bytes(self, tokens: int, itemsize: int, cpu_threads: int) -> int:
        embedding = (4 + 2 * itemsize) * self._patch_values + (4 + itemsize) * self._width
        # A norm holds up to four float32 tensors.
        attention = (16 + 4 * itemsize) * self._width
        mlp = itemsize * (2 * self._mlp_width + 4 * self._width)
        # The pixels, the hidden state and the angles.
        throughout = self._patch_values + 4 * self._width + 4 * self._head_dim
        per_patch = throughout + max(embedding, attention, mlp)
        patches = tokens * self._patches_per_token
        tiles = cpu_threads * attention_bytes_per_thread(patches, self._head_dim, itemsize)
        return patches * per_patch + tiles + tokens * itemsize * self._output_size

    def forward(self, pixels: Tensor) -> Tensor:
        grid, dtype = self.patch_embedder(self.normalize(pixels)), self.projection.weight.dtype
        angles = self._angles(grid)
        for layer in self.layers:
            layer(grid.view(-1, grid.shape[2]), angles, dtype)
        return self.projection(_norm(self.pooler(grid), self._eps).to(dtype))

    def _angles(self, grid: Tensor) -> Angles:
        """Each is [patches, 1, column and row, a quarter of a head]."""
        rows, columns, pairs = (
            torch.arange(count, dtype=torch.float32, device=grid.device)
            for count in (*grid.shape[:2], self._head_dim // 4)
        )
        positions = torch.cartesian_prod(rows, columns).flip(1)
        angles = positions[:, None, :, None] / self._rope_theta ** (pairs / len(pairs))
        return angles.cos(), angles.sin()


def _check(config: Any, max_tokens: int) -> None:
    required = {
        "hidden_activation": "gelu_pytorch_tanh",
        "num_key_value_heads": config.num_attention_heads,
    }
    for name, value in required.items():
        if getattr(config, name) != value:
            raise ValueError(f"the vision tower's {name} is {getattr(config, name)}, not {value}")
    if config.rope_parameters["rope_type"] != "axial" or config.head_dim % 4:
        raise ValueError("the vision tower needs axial RoPE, and a head_dim that 4 divides")
    if config.position_embedding_size < (longest := max_tokens * config.pooling_kernel_size):
        raise ValueError(
            f"an image can be {longest} patches long, but the vision tower's "
            f"position_embedding_size is {config.position_embedding_size}"
        )
