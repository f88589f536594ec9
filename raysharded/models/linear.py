"""A linear layer, dense or quantized, with the updates of any number of LoRA adapters."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raysharded.kernels.interface import Kernels, LowRank
from raysharded.models.spec import LinearSpec
from raysharded.models.weights import Weight, Weights


class Lora(NamedTuple):
    """One adapter's update to one of the checkpoint's linears: `up @ down`."""

    down: Tensor
    up: Tensor


def lora_rank(linear: LinearSpec, ranks: Mapping[str, int]) -> int:
    """The parts of a linear are padded to their largest rank."""
    return max(ranks.get(name, 0) for name in linear.names)


def lora_width(linear: LinearSpec) -> int:
    """Values per rank."""
    return len(linear.parts) * linear.inputs + linear.outputs


class Linear(nn.Module):
    def __init__(
        self,
        spec: LinearSpec,
        weights: Weights,
        kernels: Kernels,
        matrices: list[Weight] | None = None,
    ) -> None:
        """`matrices` are given where they are shared with another module."""
        super().__init__()
        self.spec, self._kernels, self._device = spec, kernels, weights.device
        self.matrices = matrices or weights.matrices(spec)
        self.bias: Tensor | None = None
        self.update: LowRank | None = None
        if spec.bias:
            biases = (
                weights.tensor(f"{name}.bias", spec.parts[part])[spec.places(part).argsort()]
                for part, name in enumerate(spec.names)
            )
            self.bias = torch.cat(list(biases))

    def forward(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        """`adapters` has each row's adapter, or 0; it is None if no row has one."""
        out = side_by_side([self._multiply(x, matrix) for matrix in self.matrices])
        if self.bias is not None:
            out.add_(self.bias)
        if self.update is not None and adapters is not None:
            self._kernels.add_low_rank(out, x, self.update, adapters)
        return out

    def backward(self, gradient: Tensor) -> Tensor:
        """The input's gradient, without any adapter's share."""
        widths = [len(m) if isinstance(m, Tensor) else m.outputs for m in self.matrices]
        shares = (
            part @ matrix
            if isinstance(matrix, Tensor)
            else self._kernels.linear_backward(part, matrix)
            for part, matrix in zip(gradient.split(widths, 1), self.matrices, strict=True)
        )
        return reduce(Tensor.add_, shares)

    def _multiply(self, x: Tensor, matrix: Weight) -> Tensor:
        if isinstance(matrix, Tensor):
            return self._kernels.dense_linear(x, matrix)
        return self._kernels.linear(x, matrix)

    def add_adapter(self, adapter: int, loras: Mapping[str, Lora]) -> None:
        spec = self.spec
        own = {name: loras[name] for name in spec.names if name in loras}
        if not own:
            return
        rank = lora_rank(spec, {name: len(lora.down) for name, lora in own.items()})
        like = next(iter(own.values())).down
        down = like.new_zeros(rank, len(spec.parts), spec.inputs)
        up = like.new_zeros(rank, spec.outputs)
        for part, (name, columns) in enumerate(
            zip(spec.names, up.split(spec.parts, 1), strict=True)
        ):
            if lora := own.get(name):
                down[: len(lora.down), part] = lora.down
                columns[: len(lora.down), spec.places(part)] = lora.up.T
        owners = torch.full((rank,), adapter, dtype=torch.int32)
        down, up, owners = (tensor.to(self._device) for tensor in (down, up, owners))
        if old := self.update:
            down, up, owners = map(torch.cat, zip(old[:3], (down, up, owners), strict=True))
        self.update = LowRank(down, up, owners, spec.parts)

    def remove_adapter(self, adapter: int) -> None:
        if old := self.update:
            kept = old.owners != adapter
            left = LowRank(old.down[kept], old.up[kept], old.owners[kept], old.parts)
            self.update = left if len(left.owners) else None


def side_by_side(outputs: list[Tensor]) -> Tensor:
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
