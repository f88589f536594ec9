"""Multiply by a packed matrix, whose words become 16-bit floats in registers, two at a time."""

from functools import cache

import torch
import triton
import triton.language as tl

from raysharded.kernels.cuda.tables import (
    load_entry,
    load_factor,
    load_magnitudes,
    load_plane,
    small_int_to_float,
    unfold,
)
from raysharded.kernels.encoding import Encoding

# OR-ing a small integer into these floats adds it to them exactly.
_MAGIC = {
    torch.bfloat16: (128, 0x4300, 0x3F80, "bf16"),
    torch.float16: (1024, 0x6400, 0x3C00, "f16"),
}
_SIGN_PROGRAMS = tl.constexpr(
    tuple(
        f"{{.reg .b32 a; shl.b32 a, $2, {15 - 4 * octet}; lop3.b32 $0, a, 0x80008000, $1, 0xEA;}}"
        for octet in range(4)
    )
)


def program_for(encoding: Encoding, dtype: torch.dtype) -> tuple[str | None, int, float]:
    """Triton's interpreter, which the tests use on a CPU, cannot run PTX."""
    return (None, 0, 1.0) if triton.knobs.runtime.interpret else unpacking_program(encoding, dtype)


@cache
def unpacking_program(encoding: Encoding, dtype: torch.dtype) -> tuple[str, int, float]:
    """PTX that maps two words of each plane ($4, $5) to four pairs of values ($0-$3).

    It comes with an offset, and with a factor that its values lack. $6 holds minus the sum of the
    zero point and that offset.
    """
    (low, high), (offset, magic, one, kind), factor = encoding.planes, _MAGIC[dtype], 1.0
    lines = [".reg .b32 a, b, low, high, index, half, one;", f"mov.b32 one, {one * 0x10001};"]
    if encoding.grid:
        return "", 0, factor
    if encoding.codebook and not high:
        return "{" + "\n".join(lines + _look_up_lines(encoding.codebook, dtype)) + "}", 0, factor

    def and_or(target: str, source: str, mask: int, other: object) -> str:
        return f"lop3.b32 {target}, {source}, {mask * 0x10001}, {other}, 0xEA;"

    is_wide = encoding.bits == 8 and dtype == torch.bfloat16
    for pair in range(4):
        left = low - 4 * pair
        lines += [f"shr.u32 a, $4, {4 * pair};", and_or("a", "a", 2**low - 1, magic * 0x10001)]
        if high:
            lines += [f"shl.b32 b, $5, {left};" if left > 0 else f"shr.u32 b, $5, {-left};"]
            lines += [and_or("a", "b", 2**high - 1 << low, "a")]
        if encoding.codebook:  # E4M3's fields move into place, and the factor mends the exponent.
            shift, factor = (4, 2.0**120) if is_wide else (7, 2.0**8)
            lines += ["shl.b32 b, a, 8;", "and.b32 b, b, 0x80008000;", f"shl.b32 a, a, {shift};"]
            lines += [and_or(f"${pair}", "a", 127 << shift, "b")]
            continue
        if is_wide:  # The eighth bit is in the exponent: take off 128 where it is set, else 256.
            lines += ["lop3.b32 b, a, 0x00800080, 0xC380C380, 0x6A;", "and.b32 a, a, 0x437F437F;"]
            lines += ["fma.rn.bf16x2 a, a, one, b;"]
        lines += [f"fma.rn.{kind}x2 ${pair}, a, one, $6;"]
    return "{" + "\n".join(lines) + "}", -128 if is_wide else offset, factor


def _look_up_lines(codebook: tuple[float, ...], dtype: torch.dtype) -> list[str]:
    # prmt picks four of eight bytes, so the table is looked up as low and high bytes, once in
    # each of its halves; a nibble's top bit then chooses the half.
    planes = torch.tensor(codebook, dtype=dtype).view(torch.uint8).view(16, 2).T.contiguous()
    lines = [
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
    return lines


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
def _portable_octet(
    low: tl.tensor, high: tl.tensor, lookup: tl.tensor, OCTET: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    code = low >> 4 * OCTET & (2**W.low_bits - 1)
    code |= (high >> 4 * OCTET & (2**W.high_bits - 1)) << W.low_bits
    return code.to(tl.float32) if lookup is None else tl.load(lookup + code)


@triton.jit
def _unpack(
    low: tl.tensor,
    high: tl.tensor,
    zero: tl.tensor,
    lookup: tl.tensor,
    dtype: tl.constexpr,
    W: tl.constexpr,
    PTX: tl.constexpr,
    OFFSET: tl.constexpr,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`codebook[code] - zero` for the two octets of each strip's first or second half."""
    if PTX is None:
        first = (_portable_octet(low, high, lookup, 2 * HALF, W) - zero).to(dtype)
        second = (_portable_octet(low, high, lookup, 2 * HALF + 1, W) - zero).to(dtype)
    else:  # The assembler drops what is not used, or is computed twice.
        shift = (-OFFSET - zero).to(dtype)
        octets = tl.inline_asm_elementwise(
            PTX, "=r,=r,=r,=r,r,r,r", [low, high, shift], (shift.dtype,) * 4, True, pack=2
        )
        first, second = octets[2 * HALF], octets[2 * HALF + 1]
    return first, second


@triton.jit
def _signed(
    magnitudes: tl.tensor, signs: tl.tensor, OCTET: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    if PTX is None:
        result = tl.where(signs >> 4 * OCTET & 1 != 0, -magnitudes, magnitudes)
    else:
        result = tl.inline_asm_elementwise(
            _SIGN_PROGRAMS[OCTET], "=r,r,r", [magnitudes, signs], magnitudes.dtype, True, pack=2
        )
    return result


@triton.jit
def _as_if_loaded(values: tl.tensor, address: tl.tensor) -> tl.tensor:
    """Triton unpacks in the tensor cores' layout only if all that goes into a tile comes from
    loads. Otherwise the tile passes through shared memory. This load is masked off."""
    return tl.load(address.to(tl.pointer_type(tl.int32)) + values, values < 0, values)


@triton.jit
def packed_tile(
    tables: tl.tuple,
    lookup: tl.tensor,
    output: tl.tensor,
    loaded_output: tl.tensor,
    loaded_lane: tl.tensor,
    step: tl.tensor,
    dtype: tl.constexpr,
    W: tl.constexpr,
    PTX: tl.constexpr,
    OFFSET: tl.constexpr,
    FACTOR: tl.constexpr,
    SCALE_SUMS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> tl.tensor:
    """[outputs, BLOCK_INPUTS], from input `step * BLOCK_INPUTS`. `loaded_output` and `loaded_lane`
    are the outputs along the second of three dimensions, and 0 to 7 along the third."""
    codes, scales, zeros, mins, super_scales, super_mins, high_codes, _ = tables
    STRIPS: tl.constexpr = BLOCK_INPUTS // 32
    MIDDLE: tl.constexpr = 2 ** (W.low_bits + W.high_bits - 1)
    IS_CENTRED: tl.constexpr = W.has_mins or W.zero_dtype == "float32"
    strip = tl.arange(0, STRIPS)[:, None, None]
    at, lane = strip * W.outputs + output[None, :, None], tl.arange(0, 8)[None, None, :]
    before, super_group = step * (STRIPS * W.outputs * 2), step * BLOCK_INPUTS // W.super_size
    if not W.grid_size:
        low = load_plane(codes + before * W.low_bits, at, lane, None, W.low_bits)
        low = unfold(low, loaded_lane, W.low_bits)
    if W.high_bits:
        high = load_plane(high_codes + before * W.high_bits, at, lane, None, W.high_bits)
        high = unfold(high, loaded_lane, W.high_bits)
    else:
        high = low  # It is ignored.
    for half in tl.static_range(2):
        if W.group_size % BLOCK_INPUTS == 0:
            group = step // (W.group_size // BLOCK_INPUTS)
        elif W.group_size == 16:
            group = 2 * (step * STRIPS + strip) + half
        else:
            group = (step * STRIPS + strip) // (W.group_size // 32)
        if W.zero_dtype == "uint8":
            zero = small_int_to_float(load_entry(zeros, group, loaded_output, None, W))
        else:  # With mins, codes are centred, which keeps rounding errors small.
            zero = tl.full((1, 1, 1), MIDDLE if IS_CENTRED else W.zero, tl.float32)
        if W.grid_size:
            octet, own = 4 * (step * STRIPS + strip) + 2 * half, output[None, :, None]
            a = load_magnitudes(tables, lookup, octet, own, None, W)
            b = load_magnitudes(tables, lookup, octet + 1, own, None, W)
            a, b = _signed(a, high, 2 * half, PTX), _signed(b, high, 2 * half + 1, PTX)
        else:
            a, b = _unpack(low, high, zero, lookup, dtype, W, PTX, OFFSET, half)
        if not SCALE_SUMS:
            scale = load_factor(scales, super_scales, group, super_group, loaded_output, None, W)
            if W.has_mins:
                least = load_factor(mins, super_mins, group, super_group, loaded_output, None, W)
                offset = (MIDDLE * scale - least).to(dtype)
            else:
                offset = tl.zeros_like(a)
            rounded = (scale * FACTOR).to(dtype)
            a, b = _fma(a, rounded, offset, PTX), _fma(b, rounded, offset, PTX)
        elif FACTOR != 1:
            factor, none = tl.full(a.shape, FACTOR, dtype), tl.zeros_like(a)
            a, b = _fma(a, factor, none, PTX), _fma(b, factor, none, PTX)
        if half == 0:
            first_half = tl.join(a, b)
    tile = tl.permute(tl.join(first_half, tl.join(a, b)), (1, 0, 4, 3, 2))
    return tl.reshape(tile, (output.shape[0], BLOCK_INPUTS))


@triton.jit
def packed_product(
    rows: tl.tensor,
    exists: tl.tensor,
    tables: tl.tuple,
    lookup: tl.tensor,
    output: tl.tensor,
    first_step: tl.tensor,
    last_step: tl.tensor,
    W: tl.constexpr,
    PTX: tl.constexpr,
    OFFSET: tl.constexpr,
    FACTOR: tl.constexpr,
    SCALE_SUMS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """[outputs, rows]: the transposed product, which makes the weights the operand in registers.

    `rows` has each row's address. With SCALE_SUMS, a step lies within one group, whose scale is
    applied to the float32 result. Float zero points are taken to be in the middle of the codes.
    """
    codes, scales, _, _, super_scales, _, _, _ = tables
    dtype: tl.constexpr = rows.dtype.element_ty
    column = tl.arange(0, BLOCK_INPUTS)[None, :]
    loaded_output = _as_if_loaded(output, codes)[None, :, None]
    loaded_lane = _as_if_loaded(tl.arange(0, 8), codes)[None, None, :]
    total = tl.zeros((output.shape[0], rows.shape[0]), tl.float32)
    for step in tl.range(first_step, last_step, num_stages=STAGES):
        inputs = tl.load(rows + step * BLOCK_INPUTS + column, exists, 0.0)
        tile = packed_tile(
            tables, lookup, output, loaded_output, loaded_lane, step,
            dtype, W, PTX, OFFSET, FACTOR, SCALE_SUMS, BLOCK_INPUTS,
        )  # fmt: skip
        if SCALE_SUMS:
            group = step // (W.group_size // BLOCK_INPUTS)
            super_group = step * BLOCK_INPUTS // W.super_size
            scale = load_factor(scales, super_scales, group, super_group, output, None, W)
            total += tl.dot(tile, tl.trans(inputs)) * scale[:, None]
        else:
            total = tl.dot(tile, tl.trans(inputs), total)
            if PTX is not None:
                # Reading the sum waits for the product. Otherwise Triton lets it run into the next
                # step on Hopper, which unpacks into the registers that it is still reading.
                total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, True, 1)
    return total


def can_scale_sums(encoding: Encoding, block_inputs: int) -> bool:
    return encoding.group_size % block_inputs == 0 and not (encoding.has_mins or encoding.grid)
