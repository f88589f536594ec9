"""How a module declares its weights, and what it asks of whoever supplies them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from raysharded.kernels.quantized import QuantizedWeight
from raysharded.layers.row_orders import RowOrder

Weight = Tensor | QuantizedWeight
Lookup = Callable[[Tensor], Tensor]
"""From indices to those rows of a table, both on the host."""


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that is used as it is stored, such as a norm's weight or an embedding."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None = None
    """None stands for the activations' dtype."""
    optional: bool = False
    is_table: bool = False
    """Whether a token reads only a few of its rows."""
    on_host: bool = False
    """Whether it stays in the host's memory when the stage runs on a GPU."""
    may_be_packed: bool = False
    """Whether its module takes it as `WeightLoader.table` gives it."""

    @property
    def matrix_name(self) -> str:
        """A table may be stored packed, as a linear of this name would be."""
        return self.name.removesuffix(".weight")


@dataclass(frozen=True)
class LinearSpec:
    """Linears of the checkpoint that read the same input, with their outputs side by side."""

    names: tuple[str, ...]
    """For experts, `{}` stands for the expert's index."""
    parts: tuple[int, ...]
    inputs: int
    bias: bool = False
    quantizable: bool = True
    """While loading. A checkpoint may have quantized it all the same."""
    row_orders: tuple[RowOrder | None, ...] = ()
    """For each part, if any part's rows are rearranged."""
    lora: Literal["train", "serve", "none"] = "train"
    """Whether an adapter on it can be trained, only loaded, or neither."""
    transposed: bool = False
    """Whether its dense weight is stored as [inputs, outputs]."""
    num_experts: int = 0
    top_k: int = 0
    stacked_name: str = ""
    """Of the tensor that holds all experts, in checkpoints that do not store them one by one."""
    stack: LinearSpec | None = None
    """For one expert: the spec of all."""
    index: int = 0
    """For one expert: its place among them."""

    @property
    def outputs(self) -> int:
        return sum(self.parts)

    @property
    def lora_names(self) -> tuple[str, ...]:
        """What an adapter's matrices go by. A stack's parts share one pair."""
        return (self.stacked_name,) if self.num_experts else self.names

    @property
    def lora_parts(self) -> tuple[int, ...]:
        """The outputs of each of the `lora_names`."""
        return (self.outputs,) if self.num_experts else self.parts

    def expert(self, index: int) -> LinearSpec:
        names = tuple(name.format(index) for name in self.names)
        return replace(self, names=names, num_experts=0, top_k=0, stack=self, index=index)

    def single_name(self, expert: int) -> str:
        return f"{self.stacked_name}.{expert}"

    def single(self, expert: int) -> LinearSpec:
        """A stack of that one expert, for an adapter that has no update to the whole stack."""
        return replace(self, num_experts=1, stacked_name=self.single_name(expert))

    def members(self) -> list[LinearSpec]:
        """Each expert's own spec, or itself if it is an ordinary linear."""
        return [self.expert(index) for index in range(self.num_experts)] or [self]

    def biases(self) -> list[TensorSpec]:
        parts = zip(self.names, self.parts, strict=True)
        return [TensorSpec(f"{name}.bias", (outputs,)) for name, outputs in parts if self.bias]

    def places(self, part: int) -> Tensor:
        """For each stored row of a part, which of that part's outputs it is."""
        order = self.row_orders[part] if self.row_orders else None
        return order.places(self.parts[part]) if order else torch.arange(self.parts[part])


WeightSpec = TensorSpec | LinearSpec


class WeightLoader(Protocol):
    """Everything that it returns is on `device`, unless its spec says `on_host`."""

    device: torch.device
    dtype: torch.dtype
    maps_tables: bool

    def has(self, name: str) -> bool:
        """For optional tensors."""

    def tensor(self, spec: TensorSpec) -> Tensor:
        """Dense, even if it is stored packed."""

    def table(self, spec: TensorSpec) -> Weight:
        """Dense or packed, as it is stored."""

    def mapped_table(self, spec: TensorSpec) -> Lookup:
        """With `maps_tables`, in place of `table` for one that is `on_host`. No row is held."""

    def matrices(self, linear: LinearSpec) -> list[Weight]:
        """One matrix or, where its parts are stored differently, one per run of like parts."""

    def stacks(self, linear: LinearSpec) -> list[Weight] | None:
        """The same for all experts at once, if one launch can run them."""


class WeightedModule(nn.Module):
    """A module with weights of its own. It is built without them, so building costs nothing."""

    def weights(self) -> list[WeightSpec]:
        raise NotImplementedError

    def load(self, loader: WeightLoader) -> None:
        raise NotImplementedError


def weights_of(module: nn.Module) -> Iterator[WeightSpec]:
    for child in module.modules():
        if isinstance(child, WeightedModule):
            yield from child.weights()


def load_weights(module: nn.Module, loader: WeightLoader) -> None:
    for child in list(module.modules()):  # Loading experts adds modules.
        if isinstance(child, WeightedModule):
            child.load(loader)
