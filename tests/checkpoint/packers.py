"""Write a small model in each quantized format, bit by bit, sharing no code with the readers."""

import json
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file, save_file


@dataclass(frozen=True)
class Packing:
    kind: str
    """early, grouped (no g_idx), gptq, gptq_v2, awq, ct, ct-symmetric, int8, or in `BY_BLOCK`"""
    bits: int = 4
    group: int = -1
    order: str | None = None
    """`own` shuffles each linear's inputs differently; `shared`, all of one width alike."""
    scale_dtype: torch.dtype = torch.float16
    symmetric: bool = False
    rows: int = 1
    """Of a block, where -1 means all."""


BY_BLOCK = {
    "fp8": ("weight", "weight_scale_inv"),
    "autofp8": ("weight", "weight_scale"),
    "fbgemm": ("weight", "weight_scale"),
    "mxfp8": ("weight", "weight_scale"),
    "ct-int8": ("weight", "weight_scale"),
    "nvfp4": ("weight", "weight_scale"),
    "ct-nvfp4": ("weight_packed", "weight_scale"),
    "mxfp4": ("weight", "weight_scale"),
    "ct-mxfp4": ("weight_packed", "weight_scale"),
}
"""What each kind calls its codes and its scales."""
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def stream(values, bits):
    """Each row as little-endian int32 words."""
    ones = (values.numpy()[:, :, None] >> np.arange(bits) & 1).reshape(len(values), -1)
    ones = np.pad(ones, ((0, 0), (0, -ones.shape[1] % 32))).astype(np.uint8)
    return torch.from_numpy(np.ascontiguousarray(np.packbits(ones, 1, "little")).view("<i4"))


def pack_blocks(weight, packing):
    kind, (outputs, inputs), stored = packing.kind, weight.shape, {}
    sizes = zip((packing.rows, packing.group), weight.shape, strict=True)
    down, across = (torch.arange(whole) // (size if size > 0 else whole) for size, whole in sizes)
    block = down[:, None] * inputs + across
    largest = torch.zeros(outputs * inputs).scatter_reduce(
        0, block.flatten(), weight.abs().flatten(), "amax"
    )
    top = 6 if "fp4" in kind else 127 if kind == "ct-int8" else 448
    steps = largest.view(outputs, inputs)[: down[-1] + 1, : across[-1] + 1] / top
    if "mx" in kind:
        scales = (steps.log2().ceil() + 127).byte()
        steps = torch.exp2(scales - 127.0)
    elif "nvfp4" in kind:
        factor = steps.max() / 448
        scales = (steps / factor).to(torch.float8_e4m3fn)
        steps = scales.float() * factor
        stored = {"weight_scale_2": factor, "input_scale": torch.tensor(3.0)}
        if kind == "ct-nvfp4":
            stored = {"weight_global_scale": 1 / factor[None], "input_global_scale": torch.ones(1)}
    else:
        steps = (scales := steps.to(packing.scale_dtype)).float()
    steps = steps[down][:, across]
    scaled = (weight / steps).clamp(-top, top)
    if top == 6:
        index = (scaled.abs()[..., None] - FP4).abs().argmin(-1)
        nibbles, values = (index + 8 * (scaled < 0)).byte(), FP4[index] * scaled.sign()
        codes = nibbles[:, ::2] + 16 * nibbles[:, 1::2]
    else:
        codes = scaled.round().to(torch.int8) if top == 127 else scaled.to(torch.float8_e4m3fn)
        values = codes.float()
    if kind == "autofp8":
        scales, stored = scales.squeeze(), {"input_scale": torch.tensor(3.0)}
    return stored | dict(zip(BY_BLOCK[kind], (codes, scales), strict=True)), values * steps


def pack_linear(name, weight, packing):
    """The tensors to store, and the float32 matrix that they stand for."""
    (outputs, inputs), kind, bits = weight.shape, packing.kind, packing.bits
    if kind in BY_BLOCK:
        return pack_blocks(weight, packing)
    if kind == "int8":
        largest = weight.abs().amax(1)
        codes = (weight * 127 / largest[:, None]).round().to(torch.int8)
        return {"weight": codes, "SCB": largest}, codes * largest[:, None] / 127

    seed = zlib.crc32(name.encode())
    chance = torch.Generator().manual_seed(seed)
    group = torch.arange(inputs) // (packing.group if packing.group > 0 else inputs)
    if packing.order:
        shuffle = torch.Generator().manual_seed(seed if packing.order == "own" else 0)
        group = group[torch.randperm(inputs, generator=shuffle)]
    shape, levels = (outputs, int(group.max()) + 1), 2**bits
    scales = (torch.rand(shape, generator=chance) + 1) * 3 * weight.std() / levels
    scales = scales.to(packing.scale_dtype)
    # Mostly near the middle, as real ones are, and sometimes at either end.
    zeros = torch.randint(levels // 2 - 1, levels // 2 + 1, shape, generator=chance)
    rare = torch.rand(shape, generator=chance) < 0.05
    zeros = torch.where(rare, torch.randint(2, shape, generator=chance) * (levels - 1), zeros)
    if packing.symmetric or kind == "ct-symmetric":
        zeros.fill_(levels // 2)
    steps, offsets = scales.float()[:, group], zeros[:, group]
    codes = ((weight / steps).round() + offsets).clamp(0, levels - 1).long()
    values = (codes - offsets) * steps

    if kind == "early":
        floats = (scales * (zeros + torch.rand(shape, generator=chance) - 0.5)).to(scales.dtype)
        stored = {"qweight": stream(codes, bits).T, "scales": scales, "zeros": floats}
        return stored, codes * steps - floats.float()
    if kind == "awq":
        lanes = torch.arange(outputs).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        words = {"qweight": stream(codes[lanes].T, bits), "qzeros": stream(zeros[lanes].T, bits)}
        return words | {"scales": scales.T}, values
    if kind.startswith("ct"):
        stored = {"weight_packed": stream(codes, bits), "weight_scale": scales}
        stored["weight_shape"] = torch.tensor(weight.shape)
        if kind == "ct":
            stored["weight_zero_point"] = stream(zeros.T, bits).T
        return stored | ({"weight_g_idx": group.int()} if packing.order else {}), values

    words = stream(zeros.T, bits)
    if kind != "gptq_v2":
        ones = stream(torch.ones(1, 32, dtype=torch.long), bits)[0, 0]
        words = stream((zeros.T - 1) % levels, bits) if 32 % bits else words - ones
    stored = {"qweight": stream(codes, bits).T, "qzeros": words, "scales": scales.T}
    return stored | ({} if kind == "grouped" else {"g_idx": group.int()}), values


def settings_for(packing):
    kind, sizes = packing.kind, {"bits": packing.bits, "group_size": packing.group}
    if kind.startswith("ct"):
        weights = {"num_bits": packing.bits, "group_size": packing.group, "symmetric": kind != "ct"}
        groups = {"group_0": {"weights": weights}}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": groups,
        }
    return {
        "gptq": {"quant_method": "gptq"} | sizes,
        "gptq_v2": {"quant_method": "gptq", "checkpoint_format": kind} | sizes,
        "awq": {"quant_method": "awq", "version": "GEMM"} | sizes,
        "int8": {"quant_method": "bitsandbytes", "load_in_8bit": True},
    }.get(kind)


def pack_folder(folder, packing, exceptions=None, settings=None):
    """Quantize a saved model in place. Returns a folder with the dense model that it stands for.

    `exceptions` has other packings, or None for dense, by a part of the linear's name.
    """
    exceptions = {"embed": None, ".gate.": None, "router": None} | (exceptions or {})
    packed, dense = {}, load_file(folder / "model.safetensors")
    for name, weight in dense.items():
        own = None if "lm_head" in name else packing
        own = next((other for part, other in exceptions.items() if part in name), own)
        if own is None or weight.dim() != 2 or not name.endswith(".weight"):
            packed[name] = weight
            continue
        stored, dense[name] = pack_linear(name, weight, own)
        if own.kind in ("early", "grouped") and name.replace("weight", "bias") not in dense:
            stored["bias"] = torch.zeros(len(weight))
        prefix = name.removesuffix("weight")
        packed |= {prefix + suffix: tensor.contiguous() for suffix, tensor in stored.items()}

    (twin := folder / "dense").mkdir()
    save_file(dense, twin / "model.safetensors", {"format": "pt"})
    save_file(
        {name: tensor.clone() for name, tensor in packed.items()}, folder / "model.safetensors"
    )
    config = json.loads((folder / "config.json").read_text())
    (twin / "config.json").write_text(json.dumps(config))
    if settings := settings or settings_for(packing):
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return twin
