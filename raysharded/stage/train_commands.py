"""What a training run tells a stage, and what the stage answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from raysharded.layers.lora import Kind, Matrices, Target
from raysharded.protocol import StepStats

NO_TARGET = -1


class MicroBatch(NamedTuple):
    """Whole examples, end to end."""

    token_ids: np.ndarray
    targets: np.ndarray
    """Per token: the next one if it counts in the loss, else `NO_TARGET`."""
    lengths: list[int]
    noise: np.ndarray | None
    """int32 per token, if there is dropout."""
    temperature: float = 1.0
    """It divides the logits."""


class TokenLoss(Protocol):
    """A micro-batch's loss. It is pickled, and autograd differentiates it on the last stage."""

    def __call__(self, logprobs: Tensor) -> Tensor:
        """From the targets' log-probabilities, in their order, as float64 on the CPU."""


class PassRoom(NamedTuple):
    """What the plan lets a stage keep between a micro-batch's forward and backward passes."""

    in_flight: int = 1
    """Micro-batches between the two."""
    kept_rows: int = 0
    """Tokens times layers, for each of them, whose activations are kept rather than recomputed."""
    host_tokens: int = 0
    """The most in a micro-batch, if the layers' inputs wait in host memory."""
    graph_tokens: int = 0
    """The most in a micro-batch that is captured."""
    graph_kept_rows: int = 0


@dataclass(frozen=True)
class Begin:
    targets: dict[str, Target]
    dropout: float
    keeps_reference: bool = False
    """Whether the reference has an adapter, which is then written as the kind `reference`."""
    room: PassRoom = field(default_factory=PassRoom)


@dataclass(frozen=True)
class Forward:
    """The last stage goes on to the loss, and straight back."""

    index: int
    batch: MicroBatch
    weight: float | None
    """Of the loss in the gradient. With None there is no backward pass."""
    loss: TokenLoss | None = None
    """None stands for the sum of the cross-entropies."""
    reference: bool = False
    """Whether to run the model as it was when the run began. There is no backward pass then."""


@dataclass(frozen=True)
class Backward:
    index: int


@dataclass(frozen=True)
class Work:
    """Start a pass, or without one go on with the last. Between layers, once `seconds` have gone
    by, the stage breaks off so that generation gets its turn."""

    start: Forward | Backward | None
    seconds: float


@dataclass(frozen=True)
class Measure:
    """Answered with the gradient's squared norm."""


@dataclass(frozen=True)
class Optimize:
    count: int
    lr: float
    weight_decay: float
    factor: float


@dataclass(frozen=True)
class Publish:
    """Generate with the adapter as it is now, under the number `POLICY`, until `End`."""

    ranks: dict[str, int]
    """Of its targets."""


@dataclass(frozen=True)
class Discard:
    """Forget the gradients, and the passes under way."""


@dataclass(frozen=True)
class Read:
    kind: Kind
    names: list[str]


@dataclass(frozen=True)
class Write:
    kind: Kind
    matrices: Matrices


@dataclass(frozen=True)
class End:
    pass


TrainCommand = Begin | Work | Measure | Optimize | Publish | Discard | Read | Write | End


class Progress(NamedTuple):
    """The answer to `Work`."""

    finished: bool
    logprobs: np.ndarray | None
    """float32, of the targets, from the last stage."""
    stats: StepStats
