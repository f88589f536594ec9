"""What a run can optimize, by the name that `--objective` takes."""

from __future__ import annotations

from typing import Any

from raysharded.training.objectives.dpo import Preferences
from raysharded.training.objectives.grpo import GroupRelative
from raysharded.training.objectives.interface import Objective
from raysharded.training.objectives.supervised import Supervised

OBJECTIVES: dict[str, type[Objective[Any]]] = {
    "sft": Supervised,
    "dpo": Preferences,
    "grpo": GroupRelative,
}
