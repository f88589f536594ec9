"""The PTX that unpacks tiles, run an instruction at a time, since Triton's interpreter skips it."""

import re

import pytest
import torch

from raysharded.kernels.encoding import Encoding
from raysharded.kernels.quantized import QuantizedWeight
from tests.kernels.cases import FORMATS, encoding_for

triton = pytest.importorskip("triton")
from raysharded.kernels.cuda import unpack  # noqa: E402


def run(program, dtype, *inputs):
    """Registers are int64 tensors. Returns the outputs as pairs of floats."""
    registers = {f"${4 + i}": value.long() & 0xFFFFFFFF for i, value in enumerate(inputs)}

    def floats(pairs):
        return pairs.int()[..., None].view(dtype).double()

    def lop3(a, b, c, table):
        terms = (i for i in range(8) if table >> i & 1)
        return sum(
            (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in terms
        )

    operations = {
        "mov": lambda a: a,
        "shl": lambda a, b: a << b,
        "shr": lambda a, b: a >> b,
        "and": lambda a, b: a & b,
        "lop3": lop3,
        "prmt": lambda a, b, c: sum(
            ((b << 32 | a) >> 8 * (c >> 4 * i & 7) & 255) << 8 * i for i in range(4)
        ),
        "fma": lambda a, b, c: (
            (floats(a) * floats(b) + floats(c)).to(dtype).view(torch.int32)[..., 0].long()
        ),
    }
    for name, operands in re.findall(r"\n(\w+)\.\S+ (.*);", program):
        target, *sources = operands.split(", ")
        values = (registers[x] if x in registers else torch.tensor(int(x, 0)) for x in sources)
        registers[target] = operations[name](*values) & 0xFFFFFFFF
    return [floats(registers[f"${i}"]) for i in range(4)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("method", [x for x in FORMATS if not encoding_for(x, 32, 256).grid])
def test_programs_give_the_codes_values(method, dtype):
    torch.manual_seed(0)
    like = encoding_for(method, 32, 256)
    zero = 0 if like.codebook else 2**like.bits - 3
    encoding = Encoding(like.bits, 32, torch.float32, codebook=like.codebook, zero=zero)
    codes = torch.randint(2**like.bits, (64, 32), dtype=torch.uint8)
    weight = QuantizedWeight.pack(encoding, codes, torch.ones(64, 1))
    program, offset, factor = unpack.unpacking_program(encoding, dtype)

    def unfolded(plane):
        return torch.cat([plane >> i for i in range(0, 4, plane.shape[-1] // 2)], -1)

    low, high = weight.tables.codes, weight.tables.high_codes
    planes = [unfolded(x)[0].view(torch.int32) for x in (low, low if high is None else high)]
    shift = torch.full((2,), -offset - zero, dtype=dtype).view(torch.int32)[0]
    values = torch.stack(run(program, dtype, *planes, shift), dim=1).flatten(1) * factor
    assert values.equal(weight.dequantize().to(dtype).double())
