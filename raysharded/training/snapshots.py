"""The files of an adapter, and of a checkpoint: an adapter with all that a run needs to go on."""

from __future__ import annotations

import json
import os
import re
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from raysharded.checkpoint.adapter import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    matrix_key,
)
from raysharded.checkpoint.adapter_notes import NOTES_FILE, Notes
from raysharded.checkpoint.locate import read_versioned_json
from raysharded.checkpoint.quantize import Quantization
from raysharded.errors import InputError, summary
from raysharded.layers.lora import Kind, Matrices

CHECKPOINT_VERSION = 2
STATE_FILE = "state.json"
MOMENTS: tuple[Kind, ...] = ("first_moment", "second_moment")
ADAPTER_FILES = (WEIGHTS_FILE, NOTES_FILE, CONFIG_FILE)

LogEntry = dict[str, Any]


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
    rows: str | None = None
    """A hash of the dataset's rows. Version 1 has none."""
    keeps_reference: bool = False
    """Whether the checkpoint holds the adapter that the run began from."""

    @property
    def quantization(self) -> Quantization | None:
        """How dense weights were quantized. Version 1 records that only here."""
        return Quantization.from_label(self.model.rpartition("(")[2].removesuffix(")"))


def write_adapter(folder: Path, config: dict[str, Any], notes: Notes, weights: Matrices) -> None:
    _write_json(folder / CONFIG_FILE, config, indent=2)
    _write_json(folder / NOTES_FILE, notes.as_json(), indent=2)
    _write_matrices(folder / WEIGHTS_FILE, weights)


def write_moment(folder: Path, kind: Kind, matrices: Matrices) -> None:
    _write_matrices(folder / f"{kind}.safetensors", matrices)


def write_state(folder: Path, state: State) -> None:
    _write_json(folder / STATE_FILE, {"version": CHECKPOINT_VERSION, **asdict(state)}, indent=None)


def read_state(folder: Path) -> State:
    """Also checks that the checkpoint's other files are whole."""
    path = folder / STATE_FILE
    stored = read_versioned_json(path, CHECKPOINT_VERSION)
    try:
        state = TypeAdapter(State).validate_python(stored)
        datetime.fromisoformat(state.began)
        if [entry["step"] for entry in state.log if "loss" in entry] != [
            *range(1, len(state.log) + 1)
        ]:
            raise ValueError("its log has gaps")
    except (ValueError, KeyError) as error:
        raise _damaged(path, error) from None
    kinds = (*MOMENTS, *["reference"] * state.keeps_reference)
    for name in (WEIGHTS_FILE, *(f"{kind}.safetensors" for kind in kinds)):
        try:
            with safe_open(folder / name, "numpy"):
                pass
        except (OSError, SafetensorError) as error:
            raise _damaged(folder / name, error) from None
    return state


def read_moment(folder: Path, kind: Kind, like: Matrices) -> Matrices:
    path = folder / f"{kind}.safetensors"
    try:
        stored = load_file(path)
        found = {
            name: (stored[matrix_key(name, "A")], stored[matrix_key(name, "B")]) for name in like
        }
        for name, pair in like.items():
            if [matrix.shape for matrix in found[name]] != [matrix.shape for matrix in pair]:
                raise ValueError(f"{name} has another shape than in the adapter")
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise _damaged(path, error) from None
    return found


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} is damaged: {summary(error).rstrip('.')}. Move the checkpoint away to resume "
        "from the one before."
    )


def _write_json(path: Path, content: dict[str, Any], indent: int | None) -> None:
    path.write_text(json.dumps(content, indent=indent) + "\n")


def _write_matrices(path: Path, matrices: Matrices) -> None:
    tensors = {
        matrix_key(name, letter): np.ascontiguousarray(matrix)
        for name, pair in matrices.items()
        for letter, matrix in zip("AB", pair, strict=True)
    }
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        found = re.search(r"os error (\d+)", str(error))
        raise OSError(os.strerror(int(found[1])) if found else summary(error)) from None
    # safetensors lets only its owner read a file, and a server may run as someone else.
    path.chmod((path.parent / CONFIG_FILE).stat().st_mode)
