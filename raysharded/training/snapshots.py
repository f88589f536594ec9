"""The files of an adapter, and of a checkpoint: an adapter with all that a run needs to go on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open

from raysharded.checkpoint.adapter import CONFIG_FILE, WEIGHTS_FILE
from raysharded.checkpoint.adapter_notes import NOTES_FILE, Notes
from raysharded.checkpoint.locate import read_versioned_json
from raysharded.checkpoint.quantize import Quantization
from raysharded.checkpoint.safetensors_writer import write_float32
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.config import TrainOptions
from raysharded.errors import InputError, summary
from raysharded.folders import write_json
from raysharded.layers.lora import Kind

CHECKPOINT_VERSION = 3
STATE_FILE = "state.json"
MOMENTS: tuple[Kind, ...] = ("first_moment", "second_moment")
ADAPTER_FILES = (WEIGHTS_FILE, NOTES_FILE, CONFIG_FILE)

LogEntry = dict[str, Any]
Shapes = Mapping[str, tuple[int, ...]]
Arrays = Iterable[tuple[str, np.ndarray]]
"""Both by the keys in a file."""


@dataclass
class State:
    """With the seed in `settings`, the number of steps is the data's position and the random
    state too."""

    model: str
    """The model's name, with its quantization."""
    began: str
    settings: dict[str, Any]
    data: str
    """A hash of the examples' tokens."""
    loss_scale: float
    clean_steps: int
    log: list[LogEntry]
    """An entry for each step taken."""
    rows: str | None
    """A hash of the dataset's rows. Version 1 has none."""
    has_reference: bool
    """Whether the checkpoint holds the adapter that the run began from."""
    eval_dataset: str | None
    validation: str | None
    """A hash of the validation examples. Versions 1 and 2 have none."""
    rewards: list[str]
    """The names of the reward functions."""
    comparable_from: int
    """The validations before this step measured something else."""
    validation_seconds: float

    @property
    def quantization(self) -> Quantization | None:
        """How dense weights were quantized. Version 1 records that only here."""
        return Quantization.from_label(self.model.rpartition("(")[2].removesuffix(")"))


def stored_settings(options: TrainOptions) -> dict[str, Any]:
    names = TrainOptions.model_fields.keys() - {"resume", "overwrite"}
    return options.model_dump(mode="json", include=names)


def file_of(kind: Kind) -> str:
    return WEIGHTS_FILE if kind == "weights" else f"{kind}.safetensors"


def write_adapter(
    folder: Path, config: dict[str, Any], notes: Notes, shapes: Shapes, weights: Arrays
) -> None:
    write_json(folder / CONFIG_FILE, config)
    write_json(folder / NOTES_FILE, notes.as_json())
    write_float32(folder / WEIGHTS_FILE, shapes, weights)


def write_moment(folder: Path, kind: Kind, shapes: Shapes, arrays: Arrays) -> None:
    write_float32(folder / file_of(kind), shapes, arrays)


def write_state(folder: Path, state: State) -> None:
    write_json(folder / STATE_FILE, {"version": CHECKPOINT_VERSION, **asdict(state)}, indent=None)


def read_state(folder: Path) -> State:
    """Also checks that the checkpoint's other files are whole."""
    path = folder / STATE_FILE
    stored = read_versioned_json(path, CHECKPOINT_VERSION)
    try:
        state = TypeAdapter(State).validate_python(_migrated(stored))
        datetime.fromisoformat(state.began)
        if [entry["step"] for entry in state.log if "loss" in entry] != [
            *range(1, len(state.log) + 1)
        ]:
            raise ValueError("its log has gaps")
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path, error) from None
    kinds: list[Kind] = ["weights", "reference"] if state.has_reference else ["weights"]
    for name in map(file_of, (*kinds, *(MOMENTS if state.log else ()))):
        try:
            with safe_open(folder / name, "numpy"):
                pass
        except (OSError, SafetensorError) as error:
            raise _damaged(folder / name, error) from None
    return state


def open_like(folder: Path, kind: Kind, weights: TensorFiles) -> TensorFiles:
    """A checkpoint's file of that kind, which has the keys and shapes of its weights."""
    files = TensorFiles.open(weights.source, [file_of(kind)])
    for key, entry in weights.entries.items():
        if key not in files or files.entries[key].shape != entry.shape:
            raise _damaged(folder / file_of(kind), ValueError(f"{key} is not as in the adapter"))
    return files


def _migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """An option that did not exist then had the effect of its default."""
    if stored["version"] < 2:
        stored["rows"] = None
    if stored["version"] < 3:
        stored["log"] = [entry | {"seconds_left": None} for entry in stored["log"]]
        stored |= {"has_reference": False, "eval_dataset": None, "validation": None}
        stored |= {"rewards": [], "comparable_from": 0, "validation_seconds": 0.0}
    return stored | {"settings": stored_settings(TrainOptions()) | stored["settings"]}


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} is damaged: {summary(error).rstrip('.')}. Move the checkpoint away to resume "
        "from the one before."
    )
