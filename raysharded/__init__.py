"""Run a 4-bit language model split over several GPUs. Only the names below are public."""

from typing import TYPE_CHECKING, Any

from raysharded.config import Sampling
from raysharded.errors import InputError, RayShardedError, StageError

if TYPE_CHECKING:
    from raysharded.api import ShardedModel

__all__ = ["InputError", "RayShardedError", "Sampling", "ShardedModel", "StageError"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `raysharded --help` should not pay.
    if name == "ShardedModel":
        from raysharded.api import ShardedModel

        return ShardedModel
    raise AttributeError(f"module 'raysharded' has no attribute {name!r}")
