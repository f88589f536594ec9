"""Tiny models that each format's own library packed, against what that library unpacks.

compressed-tensors, nvidia-modelopt and auto-round are no dependencies, so CI skips their tests.
"""

import copy
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, FineGrainedFP8Config

from tests import support
from tests.checkpoint.checks import assert_declared_as_found, assert_runs, assert_trains

pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 32}
FAMILIES = {
    "llama": {},
    "uneven": {"hidden_size": 192, "intermediate_size": 320},  # Blocks of 128 end early.
    "mixtral": {"model_type": "mixtral", **EXPERTS},
    "gpt_oss": {"model_type": "gpt_oss", "intermediate_size": 128, **EXPERTS},
    "olmoe": {"model_type": "olmoe", "num_experts": 3, "num_experts_per_tok": 2},
    "gpt2": {"model_type": "gpt2"},
}


def save_dense(folder, family):
    return support.save_llama(folder, **SIZES | {"initializer_range": 0.08} | FAMILIES[family])


def read_tensors(folder):
    return {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}


def check(dense, packed, unpacked, tolerance=0.2):
    """`unpacked` has the matrices as the library reads them, by their names in `dense`."""
    tensors, stored = read_tensors(dense), read_tensors(packed)
    assert unpacked
    for name, original in tensors.items():
        tensors[name] = (unpacked[name] if name in unpacked else stored[name]).float().contiguous()
        assert (tensors[name] - original).norm() <= tolerance * original.norm(), name
    save_file(tensors, dense / "model.safetensors", {"format": "pt"})
    assert_runs(packed, support.load_oracle(dense))
    assert_runs(packed, support.load_oracle(dense), model_impl="transformers")
    assert_declared_as_found(packed)
    assert_trains(packed, dense, dense.parent / "adapters")


def by_module(tensors, scale):
    """The tensors of each module that has this one."""
    modules = [name.removesuffix(scale) for name in tensors if name.endswith(scale)]
    return {
        module: {k.removeprefix(module): t for k, t in tensors.items() if k.startswith(module)}
        for module in modules
    }


# compressed-tensors


def int_weights(bits, **weights):
    return {"weights": {"num_bits": bits, "type": "int", **weights}}


def calibrate(module):
    """By the least and the greatest value, as llm-compressor does."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight, factor = module.quantization_scheme.weights, module.weight.data, None
    rows, inputs = args.block_structure or (1, args.group_size or weight.shape[1])
    rows = len(weight) if args.strategy == "tensor" else rows
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % inputs, 0, -len(weight) % rows))
    blocks = padded.unflatten(1, (-1, inputs)).unflatten(0, (-1, rows))
    for name, parameter in module.named_parameters():
        if name.startswith("input_"):
            parameter.data.fill_(1)
    if args.strategy == "tensor_group":
        module.weight_global_scale.data = factor = generate_gparam(*weight.aminmax())
    found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, factor)
    for stored, values in zip((module.weight_scale, module.weight_zero_point), found, strict=True):
        stored.data = values.to(stored.dtype).view(stored.shape)


@pytest.mark.parametrize(
    ("family", "groups", "kind"),
    [
        *(
            ("llama", {preset: ["Linear"]}, None)
            for preset in (
                *("FP8", "FP8_DYNAMIC", "MXFP8", "NVFP4", "NVFP4A16", "MXFP4", "W8A8"),
                *("W8A16", "W4A8", "W4AFP8", "W4A16_ASYM", "W5A16", "W6A16", "W7A16"),
            )
        ),
        ("uneven", {"FP8_BLOCK": ["Linear"]}, None),
        ("llama", {"W8A16": ["Linear"]}, "naive-quantized"),
        ("llama", {"own": int_weights(8, strategy="channel", symmetric=False)}, "naive-quantized"),
        ("llama", {"own": int_weights(8, strategy="tensor", symmetric=False)}, None),
        ("uneven", {"own": int_weights(8, strategy="block", block_structure=[128, 128])}, None),
        ("llama", {"NVFP4": ["re:.*mlp.*_proj$"], "FP8_BLOCK": ["re:.*[qvo]_proj$"]}, None),
        ("llama", {"W4A16": ["Linear"], "W8A8": ["re:.*down_proj", "re:.*k_proj"]}, None),
        ("llama", {"W4A16": ["Linear"], "W8A16": ["Embedding"]}, None),
        ("llama", {"NVFP4A16": ["Embedding", "Linear"]}, None),
        ("olmoe", {"FP8_DYNAMIC": ["re:.*_proj$"]}, None),
    ],
    ids=str,
)
def test_compressed_tensors(tmp_path, family, groups, kind):
    library = pytest.importorskip("compressed_tensors")
    quantization = library.quantization
    dense, packed = save_dense(tmp_path / "dense", family), tmp_path / "packed"
    model = AutoModelForCausalLM.from_pretrained(dense)
    groups = {
        k: g if isinstance(g, list) else g | {"targets": ["Linear"]} for k, g in groups.items()
    }
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    unpacked = {}
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            calibrate(module)
            unpacked[f"{name}.weight"] = quantization.fake_quantize(
                module.weight.data,
                module.weight_scale,
                module.weight_zero_point,
                scheme.weights,
                global_scale=getattr(module, "weight_global_scale", None),
            )
    compressor = library.ModelCompressor.from_pretrained_model(model, kind)
    compressor.compress_model(model)
    model.save_pretrained(packed)
    compressor.update_config(packed)
    check(dense, packed, unpacked)


# ModelOpt


def export_with_modelopt(dense, packed, preset, changes=()):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    model = AutoModelForCausalLM.from_pretrained(dense, dtype=torch.bfloat16)
    config = copy.deepcopy(getattr(quantization, f"{preset}_CFG"))
    config["quant_cfg"] += changes
    quantization.quantize(model, config, lambda _: model(torch.arange(320).view(4, -1)))
    export_hf_checkpoint(model, export_dir=packed)


def unpack_with_modelopt(codes, scale, factor):
    from modelopt.torch.quantization import qtensor

    is_4_bit = codes.dtype == torch.uint8
    shape = (*codes.shape[:-1], codes.shape[-1] * (1 + is_4_bit))
    options = {"scale": scale}
    if factor is not None:
        kind, options["double_scale"] = qtensor.NVFP4QTensor, factor
    elif scale.dtype == torch.uint8:
        kind = qtensor.MXFP4QTensor if is_4_bit else qtensor.MXFP8QTensor
    elif scale.dim() == 4:
        kind = qtensor.FP8QTensor
        options = {"scale": scale[:, 0, :, 0], "block_sizes": {-2: 128, -1: 128}}
    else:
        kind, options["scale"] = qtensor.FP8QTensor, scale[..., None]
    if is_4_bit:
        options["block_sizes"] = {-1: shape[-1] // scale.shape[-1]}
    return kind(shape, torch.float32, codes.contiguous()).dequantize(**options)


def quantizers(pattern, **settings):
    return [{"quantizer_name": pattern, "cfg": settings, "enable": True}]


NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
FP8_ATTENTION = quantizers("*self_attn.[qvo]_proj*_quantizer", num_bits=(4, 3), axis=None)
EMBEDDING_AND_HEAD = quantizers("*embed_tokens.weight_quantizer", **NVFP4) + quantizers(
    "*lm_head.weight_quantizer", **NVFP4
)


@pytest.mark.parametrize(
    ("family", "preset", "changes"),
    [
        *(
            ("llama", preset, [])
            for preset in (
                *("FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_2D_BLOCKWISE_WEIGHT_ONLY"),
                *("MXFP8_DEFAULT", "MXFP4_DEFAULT", "W4A8_MXFP4_FP8", "INT8_WEIGHT_ONLY"),
                *("NVFP4_DEFAULT", "NVFP4_MLP_ONLY", "W4A8_NVFP4_FP8"),
            )
        ),
        pytest.param("llama", "NVFP4_DEFAULT", FP8_ATTENTION, id="mixed"),
        pytest.param("mixtral", "NVFP4_EXPERTS_ONLY", FP8_ATTENTION, id="mixed experts"),
        pytest.param(
            "llama", "W4A16_NVFP4", EMBEDDING_AND_HEAD + FP8_ATTENTION, id="embedding and head"
        ),
        ("llama", "FP8_DEFAULT", quantizers("*[kv]_bmm_quantizer", num_bits=(4, 3), axis=None)),
        ("mixtral", "FP8_DEFAULT", []),
        ("mixtral", "MXFP4_DEFAULT", []),
        ("olmoe", "NVFP4_DEFAULT", []),
        ("gpt_oss", "NVFP4_DEFAULT", []),
        ("gpt_oss", "FP8_DEFAULT", []),
        ("gpt2", "NVFP4_DEFAULT", []),
    ],
)
def test_modelopt(tmp_path, family, preset, changes):
    dense, packed = save_dense(tmp_path / "dense", family), tmp_path / "packed"
    export_with_modelopt(dense, packed, preset, changes)
    tensors, unpacked = read_tensors(packed), {}
    for module, own in by_module(tensors, "weight_scale").items():
        name, scale = f"{module}weight", own["weight_scale"]
        if module.endswith("_"):  # Stacked, with the inputs first.
            codes, scale = tensors[name := module[:-1]].mT, scale.mT if scale.dim() else scale
        else:
            codes = tensors[name]
        values = unpack_with_modelopt(codes, scale, own.get("weight_scale_2"))
        unpacked[name] = values.mT if module.endswith("_") or family == "gpt2" else values
    check(dense, packed, unpacked)
    # Earlier releases wrote only hf_quant_config.json.
    support.edit_json(packed / "config.json", quantization_config=None)
    assert_declared_as_found(packed)


@pytest.mark.parametrize(
    ("family", "preset", "message"),
    [
        ("llama", "INT4_AWQ", "W4A16_AWQ"),
        ("llama", "INT8_SMOOTHQUANT", "W8A8_SQ"),
        ("gpt_oss", "MXFP4_MLP_WEIGHT_ONLY", "experts.gate_up_proj"),  # Grouped by outputs.
    ],
)
def test_what_is_refused_of_modelopt(tmp_path, family, preset, message):
    export_with_modelopt(save_dense(tmp_path / "dense", family), tmp_path / "packed", preset)
    assert message in support.refusal(tmp_path / "packed")


# AutoRound


def export_with_auto_round(dense, scheme, packing, **options):
    """Returns the folder, and the settings of each linear."""
    quantizer = pytest.importorskip("auto_round").AutoRound(
        AutoModelForCausalLM.from_pretrained(dense),
        AutoTokenizer.from_pretrained(dense),
        scheme=scheme,
        dataset=list(torch.arange(320).view(4, 1, -1)),
        nsamples=4,
        seqlen=80,
        batch_size=1,
        device_map="cpu",
        enable_torch_compile=False,
        **{"iters": 0, "disable_opt_rtn": True} | copy.deepcopy(options),
    )
    quantizer.quantize_and_save(str(output := dense.parent / "packed"), format=packing)
    return next(output.rglob("config.json")).parent, quantizer.layer_config


def unpack_with_auto_round(packed, layers):
    """Through the modules in which it runs a checkpoint on a CPU."""
    from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    stated = json.loads((packed / "config.json").read_text())["quantization_config"]
    packing, unpacked = stated.get("packing_format", "auto_round:auto_gptq"), {}
    for name, own in by_module(read_tensors(packed), "qweight").items():
        bits, size, sym = (layers[name[:-1]][key] for key in ("bits", "group_size", "sym"))
        codes, zeros, scales = own["qweight"], own["qzeros"], own["scales"].float()
        if "awq" in packing:
            unpacked[f"{name}weight"] = dequantize_gemm(codes, zeros, scales, bits, size).T
            continue
        kind = dynamic_import_quant_linear_for_packing(packing, bits, size, sym)
        # It runs only whole groups.
        inputs, padded = len(codes) * 32 // bits, len(scales) * size
        module = kind(bits, size, padded, scales.shape[1], bias=False)
        module.qweight[: len(codes)], module.qzeros, module.scales = codes, zeros, scales
        module._buffers.pop("g_idx", None)  # With one, it fails where outputs outnumber inputs.
        unpacked[f"{name}weight"] = module(torch.eye(inputs, padded)).T
    return unpacked


BY_LAYER = {
    "down_proj": {"bits": 8, "group_size": 32},
    "model.layers.1.self_attn.q_proj": {"bits": 16},
    "model.layers.0.mlp.up_proj": {"bits": 3, "group_size": 64},
    "lm_head": {"bits": 8},
}


@pytest.mark.parametrize(
    ("family", "scheme", "packing", "options"),
    [
        *(("llama", f"W{bits}A16", "auto_round", {}) for bits in (2, 3, 4, 8)),
        *(("llama", f"W{bits}A16", "auto_round", {"sym": False}) for bits in range(2, 8)),
        *(("llama", f"W{bits}A16", "auto_round:auto_gptq", {"sym": False}) for bits in (2, 3, 4)),
        *(("llama", f"W{bits}A16", "auto_round:auto_awq", {}) for bits in (4, 5, 7)),
        ("llama", "W4A16", "auto_round:gptqmodel", {"sym": False}),
        ("llama", "W4A16", "auto_round:gptqmodel", {}),
        ("llama", "W4A16", "auto_round", {"layer_config": BY_LAYER}),
        ("llama", "W4A16", "auto_round", {"layer_config": BY_LAYER, "sym": False}),
        ("llama", "W4A16", "auto_gptq", {"layer_config": BY_LAYER}),
        ("uneven", "W4A16", "auto_round", {"layer_config": BY_LAYER}),
        ("olmoe", "W4A16", "auto_round", {}),
    ],
    ids=lambda each: str(each)[:20],
)
def test_auto_round_s_integers(tmp_path, family, scheme, packing, options):
    dense = save_dense(tmp_path / "dense", family)
    if "layer_config" in options:  # It packs a head only when it tunes.
        options = options | {"iters": 1}
    packed, layers = export_with_auto_round(dense, scheme, packing, **options)
    tensors = read_tensors(packed)
    if options.get("sym", True):
        assert any(t.min() < 0 for name, t in tensors.items() if name.endswith(".scales"))
    assert ("lm_head.qweight" in tensors) == ("layer_config" in options)
    check(dense, packed, unpack_with_auto_round(packed, layers), tolerance=0.6)


@pytest.mark.parametrize(
    ("scheme", "packing"),
    [
        *((x, "auto_round") for x in ("FPW8A16", "FP8_STATIC", "FP8_BLOCK", "MXFP8")),
        *((x, y) for x in ("NVFP4", "MXFP4") for y in ("auto_round", "llm_compressor")),
        ("FP8_BLOCK", "fp8"),
    ],
)
def test_auto_round_s_floats(tmp_path, scheme, packing):
    dense = save_dense(tmp_path / "dense", "llama")
    packed, _ = export_with_auto_round(dense, scheme, packing)
    from auto_round.experimental.qmodules.fp4_utils import unpack_fp4_from_uint8

    tensors, unpacked = read_tensors(packed), {}
    suffix = "weight_scale_inv" if scheme == "FP8_BLOCK" else "weight_scale"
    for module, own in by_module(tensors, suffix).items():
        if (codes := own.get("weight_packed")) is not None:
            own["weight"] = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1])
        values, scales = own["weight"].float(), own[suffix].view(len(own[suffix]), -1)
        scales = torch.exp2(scales - 127.0) if scales.dtype == torch.uint8 else scales.float()
        scales = scales / own.get("weight_global_scale", 1)
        for dim in (0, 1):
            scales = scales.repeat_interleave(values.shape[dim] // scales.shape[dim], dim)
        unpacked[f"{module}weight"] = values * scales
    check(dense, packed, unpacked)


@pytest.mark.parametrize("scheme", ["MXINT4", "NVFP4_E5M3"])
def test_auto_round_s_lookalikes_are_refused(tmp_path, scheme):
    packed, _ = export_with_auto_round(
        save_dense(tmp_path / "dense", "llama"), scheme, "auto_round"
    )
    assert "not supported" in support.refusal(packed)


# transformers


@pytest.mark.parametrize(
    ("block", "scale_fmt"), [((64, 64), "float"), (None, "float"), ((1, 32), "ue8m0")], ids=str
)
def test_transformers_fp8_with_stacked_experts(tmp_path, block, scale_fmt):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    dense, packed = save_dense(tmp_path / "dense", "olmoe"), tmp_path / "packed"
    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    tensors, unpacked = support.load_oracle(dense).state_dict(), {}
    save_file(tensors, dense / "model.safetensors", {"format": "pt"})
    for name in [name for name in tensors if "_proj" in name]:
        tensors |= (stored := Fp8Quantize(quantizer).convert({name: tensors[name]}))
        unpacked[name] = Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)
    shutil.copytree(dense, packed)
    save_file(tensors, packed / "model.safetensors")
    stated = json.loads(config.to_json_string())
    support.edit_json(packed / "config.json", quantization_config=stated)
    check(dense, packed, unpacked)
