"""One reader per format. Each turns its tensors, without loss, into codes, scales and zeros."""

from __future__ import annotations

import torch

from raysharded.checkpoint.formats import bitsandbytes
from raysharded.checkpoint.formats.awq import Awq
from raysharded.checkpoint.formats.base import SCALES, WORDS, Format, Matrix
from raysharded.checkpoint.formats.compressed_tensors import CompressedTensors
from raysharded.checkpoint.formats.fp8 import Fp8
from raysharded.checkpoint.formats.ggml import Ggml
from raysharded.checkpoint.formats.gptq import Gptq, OldestGptq
from raysharded.checkpoint.formats.mxfp4 import MX_SCALES, Mxfp4
from raysharded.checkpoint.formats.nvfp4 import Nvfp4
from raysharded.checkpoint.formats.settings import SUPPORTED, Settings
from raysharded.checkpoint.tensors import FLOATS, TensorFiles
from raysharded.errors import InputError

DENSE = Format(None)
INSPECTED = tuple(
    f".{suffix}"
    for kind in (Gptq, CompressedTensors, bitsandbytes.FourBit, bitsandbytes.Int8)
    for suffix in kind.inspected
)
"""How the names end of the tensors whose values `identify` reads."""

_GIVEAWAYS = {
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "B": "Marlin",
    "W_q": "HQQ",
    "codebooks": "AQLM",
    "biases": "MLX",
    "wq.weight": "Meta's or Mistral's original",
}


def refuse_foreign_tensors(files: TensorFiles) -> None:
    endings = tuple(f".{suffix}" for suffix in _GIVEAWAYS)
    for name in files.entries:
        if name.endswith(endings):
            kind = next(kind for end, kind in _GIVEAWAYS.items() if name.endswith(f".{end}"))
            raise _foreign(files, name, kind)
        if name.endswith("pre_quant_scale"):
            raise InputError(
                f"{files.path(name)} holds {name}, a factor on a linear's inputs from ModelOpt's "
                "AWQ or SmoothQuant, which is not supported. Use a checkpoint without it."
            )


def identify(matrix: Matrix, settings: Settings) -> Format:
    """Tell a linear's format from its tensors, and check them against its shape."""
    if not matrix.has("weight") and Ggml.kind_of(matrix):
        return Ggml.inspect(matrix, settings)
    if matrix.has("SCB"):
        return bitsandbytes.Int8.inspect(matrix, settings)
    if any(map(matrix.has, bitsandbytes.STATES)):
        return bitsandbytes.FourBit.inspect(matrix, settings)
    if matrix.has("qweight"):
        return _identify_qweight(matrix, settings)

    codes = matrix.one_of(("weight", "weight_packed", "blocks"))
    dtype = matrix.dtype(codes)
    if dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        return Fp8.inspect(matrix, settings)
    scale_dtype = matrix.dtype("weight_scale") if matrix.has("weight_scale") else None
    if dtype == torch.uint8 and scale_dtype == torch.float8_e4m3fn:
        return Nvfp4.inspect(matrix, settings)
    if dtype in WORDS or (dtype == torch.int8 and scale_dtype in SCALES):
        return CompressedTensors.inspect(matrix, settings)
    if codes != "weight" or (dtype.itemsize == 1 and any(map(matrix.has, MX_SCALES))):
        return Mxfp4.inspect(matrix, settings)
    matrix.expect(codes, (matrix.outputs, matrix.inputs), FLOATS)
    return DENSE


def _identify_qweight(matrix: Matrix, settings: Settings) -> Format:
    if matrix.has("zeros"):
        return OldestGptq.inspect(matrix, settings)

    name = f"{matrix.name}.qweight"
    words, scales = matrix.shape("qweight"), matrix.shape("scales")
    if matrix.files.entries[name].dtype.itemsize < 4:
        raise _foreign(matrix.files, name, "the AWQ GEMV-fast or a narrow-word GPTQ")
    by_output = words[0] == scales[0] == matrix.outputs
    if by_output and scales[1] != matrix.outputs:
        raise _foreign(matrix.files, name, "the AWQ GEMV")
    return (Awq if words[1] < scales[1] else Gptq).inspect(matrix, settings)


def _foreign(files: TensorFiles, name: str, kind: str) -> InputError:
    return InputError(
        f"{files.path(name)} is in {kind} format (it holds {name}), which is not supported. "
        f"Use {SUPPORTED} in transformers' layout."
    )
