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
    """early, grouped (no g_idx), gptq, gptq_v2, awq, ct, ct-symmetric or int8"""
    bits: int = 4
    group: int = -1
    order: str | None = None
    """`own` shuffles each linear's inputs differently; `shared`, all of one width alike."""
    scale_dtype: torch.dtype = torch.float16
    symmetric: bool = False


def stream(values, bits):
    """Each row as little-endian int32 words."""
    ones = (values.numpy()[:, :, None] >> np.arange(bits) & 1).reshape(len(values), -1)
    ones = np.pad(ones, ((0, 0), (0, -ones.shape[1] % 32))).astype(np.uint8)
    return torch.from_numpy(np.ascontiguousarray(np.packbits(ones, 1, "little")).view("<i4"))


def pack_linear(name, weight, packing):
    """The tensors to store, and the float32 matrix that they stand for."""
    (outputs, inputs), kind, bits = weight.shape, packing.kind, packing.bits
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
        words = {"qweight": stream(codes[lanes].T, 4), "qzeros": stream(zeros[lanes].T, 4)}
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
        words = stream((zeros.T - 1) % 8, 3) if bits == 3 else words - ones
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


def pack_folder(folder, packing, exceptions=None):
    """Quantize a saved model in place. Returns a folder with the dense model that it stands for.

    `exceptions` has other packings, or None for dense, by a part of the linear's name.
    """
    exceptions = (exceptions or {}) | {"embed": None, ".gate.": None}
    packed, dense = {}, load_file(folder / "model.safetensors")
    for name, weight in dense.items():
        own = None if "lm_head" in name else packing
        own = next((other for part, other in exceptions.items() if part in name), own)
        if own is None or weight.dim() != 2:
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
    if settings := settings_for(packing):
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return twin
