"""Turn packed words into 16-bit floats in registers, two values an instruction."""

from functools import cache

import torch
import triton
import triton.language as tl

# OR-ing a nibble into these floats adds it to them exactly.
_MAGIC = {
    torch.bfloat16: (128, 0x4300, 0x3F80, "bf16"),
    torch.float16: (1024, 0x6400, 0x3C00, "f16"),
}


def program_for(codebook: tuple[float, ...] | None, dtype: torch.dtype) -> tuple[str | None, int]:
    """Triton's interpreter, which the tests use on a CPU, cannot run PTX."""
    return (None, 0) if triton.knobs.runtime.interpret else nibble_program(codebook, dtype)


@cache
def nibble_program(codebook: tuple[float, ...] | None, dtype: torch.dtype) -> tuple[str, int]:
    """PTX that maps two words ($4) to four pairs of values ($0-$3), and the offset it adds.

    $5 holds minus the sum of the zero point and that offset.
    """
    offset, magic, one, kind = _MAGIC[dtype]
    lines = [".reg .b32 a, b, low, high, index, half, one;", f"mov.b32 one, {one * 0x10001};"]
    if codebook is None:
        for pair in range(4):
            lines += [
                f"shr.u32 a, $4, {4 * pair};",
                f"lop3.b32 a, a, 0x000F000F, {magic * 0x10001}, 0xEA;",  # (a & mask) | magic
                f"fma.rn.{kind}x2 ${pair}, a, one, $5;",
            ]
        return "{" + "\n".join(lines) + "}", offset

    # prmt picks four of eight bytes, so the table is looked up as low and high bytes, once in
    # each of its halves; a nibble's top bit then chooses the half.
    planes = torch.tensor(codebook, dtype=dtype).view(torch.uint8).view(16, 2).T.contiguous()
    lines += [
        "prmt.b32 a, $4, 0, 0x3120;",
        "and.b32 index, a, 0x77777777;",
        "shr.u32 a, a, 1;",
        "lop3.b32 half, a, 0x44444444, 0x32103210, 0xEA;",
    ]
    for pair in (0, 2):
        for name, table in zip(("low", "high"), planes.view(torch.uint32).tolist(), strict=True):
            lines += [
                f"prmt.b32 a, {table[0]}, {table[1]}, index;",
                f"prmt.b32 b, {table[2]}, {table[3]}, index;",
                f"prmt.b32 {name}, a, b, half;",
            ]
        lines += [
            f"prmt.b32 ${pair}, low, high, 0x6240;",
            f"prmt.b32 ${pair + 1}, low, high, 0x7351;",
            "shr.u32 index, index, 16;",
            "shr.u32 half, half, 16;",
        ]
    return "{" + "\n".join(lines) + "}", 0


@triton.jit
def load_nibble_words(
    strips: tl.tensor, lane: tl.tensor, mask: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """Word `lane` (0 to 7) of the strips at these addresses, as `nibble_words` defines it."""
    if BITS == 4:
        words = tl.load(strips + lane, mask)
    else:
        words = (tl.load(strips + lane % 4, mask) >> (lane // 4 * 2).to(tl.int16)) & 0x3333
        if BITS == 3:
            top = tl.load(strips + 4 + lane % 2, mask) >> (lane // 2).to(tl.int16)
            words |= (top & 0x1111) << 2
    return words


@triton.jit
def load_group(
    table: tl.tensor, group: tl.tensor, output: tl.tensor, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """Read from [groups, OUTPUTS] through 32-bit words: Triton prefetches nothing narrower."""
    bits: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
    per_word: tl.constexpr = 32 // bits
    words = table.to(tl.pointer_type(tl.int32)) + group * (OUTPUTS // per_word)
    field = tl.load(words + output // per_word) >> (output % per_word * bits)
    if bits == 16:
        field = field.to(tl.int16)
    elif bits == 8:
        field = field.to(tl.int8)
    return field.to(table.dtype.element_ty, bitcast=True)


@triton.jit
def float_scales(stored: tl.tensor) -> tl.tensor:
    """As `QuantizedWeight.float_scales`."""
    if stored.dtype == tl.uint8:
        scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        scales = stored.to(tl.float32)
    return scales


@triton.jit
def load_scales(
    scales: tl.tensor, group: tl.tensor, output: tl.tensor, OUTPUTS: tl.constexpr
) -> tl.tensor:
    return float_scales(load_group(scales, group, output, OUTPUTS))


@triton.jit
def _look_up(codes: tl.tensor, codebook: tl.tensor) -> tl.tensor:
    return codes.to(tl.float32) if codebook is None else tl.load(codebook + codes)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Two values an instruction. Triton's own arithmetic would take the pairs apart."""
    if PTX is None:
        result = (a.to(tl.float32) * b + c).to(a.dtype)
    else:
        KIND: tl.constexpr = "bf16x2" if a.dtype == tl.bfloat16 else "f16x2"
        result = tl.inline_asm_elementwise(
            "fma.rn." + KIND + " $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], a.dtype, True, pack=2
        )
    return result


@triton.jit
def _scaled(values: tl.tensor, stored: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """A scale with more digits than the values is applied in two parts, so as to keep them."""
    if stored is not None:
        scales, rest = float_scales(stored), tl.zeros_like(values)
        rounded = scales.to(values.dtype)
        if stored.dtype != values.dtype and stored.dtype != tl.uint8:
            rest = _fma(values, (scales - rounded).to(values.dtype), rest, PTX)
        values = _fma(values, rounded, rest, PTX)
    return values


@triton.jit
def unpack_tile(
    words: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    codebook: tl.tensor,
    dtype: tl.constexpr,
    BITS: tl.constexpr,
    PTX: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    """`codebook[code] - zero` as [outputs, 32 * strips], from `words` [strips, outputs, 8 or 16].

    It is multiplied by the stored `scales`, unless that is None. They and the float32 `zeros`
    broadcast against `words`. Without `PTX` it uses portable operations.
    """
    strips: tl.constexpr = words.shape[0]
    outputs: tl.constexpr = words.shape[1]
    if BITS == 8:
        first = ((words & 255).to(tl.float32) - zeros).to(dtype)
        second = (((words >> 8) & 255).to(tl.float32) - zeros).to(dtype)
        first, second = _scaled(first, scales, PTX), _scaled(second, scales, PTX)
        tile = tl.permute(tl.join(first, second), (1, 0, 2, 3))
    else:
        if PTX is None:
            a = (_look_up(words & 15, codebook) - zeros).to(dtype)
            b = (_look_up((words >> 4) & 15, codebook) - zeros).to(dtype)
            c = (_look_up((words >> 8) & 15, codebook) - zeros).to(dtype)
            d = (_look_up((words >> 12) & 15, codebook) - zeros).to(dtype)
        else:
            shift = (-OFFSET - zeros).to(dtype)
            a, b, c, d = tl.inline_asm_elementwise(
                PTX,
                "=r,=r,=r,=r,r,r",
                [words, shift],
                dtype=(shift.dtype, shift.dtype, shift.dtype, shift.dtype),
                is_pure=True,
                pack=2,
            )
        a, b = _scaled(a, scales, PTX), _scaled(b, scales, PTX)
        c, d = _scaled(c, scales, PTX), _scaled(d, scales, PTX)
        tile = tl.permute(tl.join(tl.join(a, b), tl.join(c, d)), (1, 0, 4, 3, 2))
    return tl.reshape(tile, (outputs, 32 * strips))
