"""Tensors that a checkpoint stores in pieces."""

import random

import pytest
import torch
from safetensors.torch import save_file

from raysharded.checkpoint.containers import Joined
from raysharded.checkpoint.locate import Source
from raysharded.checkpoint.tensors import TensorFiles


@pytest.mark.parametrize("seed", range(30))
def test_any_view_reads_as_that_of_the_whole(tmp_path, seed):
    rng, whole = random.Random(seed), torch.arange(6.0 * 7 * 8).view(6, 7, 8)
    dim = rng.randrange(3)
    pieces = whole.tensor_split(sorted(rng.sample(range(1, 6), 2)), dim)
    for index, piece in enumerate(pieces):
        save_file({str(index): piece.contiguous()}, tmp_path / f"{index}.safetensors")
    files = TensorFiles.open(Source("", tmp_path), [f"{index}.safetensors" for index in range(3)])
    entry = Joined.of(list(files.entries.values()), dim)
    for action in rng.choices(["slice", "transpose", "row"], k=3):
        start = rng.randrange(len(whole))
        if action == "transpose":
            entry, whole = entry.transposed(0, -1), whole.transpose(0, -1)
        elif action == "slice":
            entry, whole = entry.slice(start, start + 4), whole[start : start + 4]
        elif whole.dim() > 1:
            entry, whole = entry.row(start), whole[start]
    files.entries["x"] = entry
    assert entry.shape == whole.shape and files.read("x").equal(whole)
