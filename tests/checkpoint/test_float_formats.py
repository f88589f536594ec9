"""FP8, NVFP4, MXFP4, int8 and AutoRound, in their writers' layouts, and mixes of them."""

import json
import logging
import random
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from raysharded.checkpoint import loader
from raysharded.checkpoint.formats.settings import Settings, read_settings
from raysharded.kernels.encoding import nvfp4
from tests import support
from tests.checkpoint.checks import assert_declared_as_found, assert_runs, assert_trains
from tests.checkpoint.packers import BY_BLOCK, Packing, pack_folder, pack_linear
from tests.checkpoint.test_formats import UP, read_back
from tests.models.tiny_models import save_tiny
from tests.support import load_oracle, refusal

BLOCKS, ROWS, TENSOR = (
    Packing("fp8", 8, 128, rows=48),
    Packing("autofp8"),
    Packing("autofp8", rows=-1),
)
NVFP4, MXFP4, MXFP8 = (
    Packing("nvfp4", group=16),
    Packing("mxfp4", group=32),
    Packing("mxfp8", 8, 32),
)
CT_NVFP4, CT_MXFP4 = Packing("ct-nvfp4", group=16), Packing("ct-mxfp4", group=32)
FP8_CONFIG = {"quant_method": "fp8", "weight_block_size": [48, 128]}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return support.save_llama(tmp_path_factory.mktemp("small"), num_hidden_layers=2)


@pytest.fixture
def folder(small, tmp_path):
    return shutil.copytree(small, tmp_path / "model")


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | settings


def group(kind, targets, bits, number, **weights):
    weights |= {"num_bits": bits, "type": number}
    return {"format": kind, "targets": targets, "weights": weights}


def compressed(*groups, ignore=("lm_head",)):
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "config_groups": {f"group_{index}": each for index, each in enumerate(groups)},
        "ignore": ignore,
    }


def auto_round(packing, **settings):
    usual = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False}
    return usual | {"packing_format": packing} | settings


@pytest.mark.parametrize("seed", range(48))
def test_reading_loses_nothing(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(loader, "_CHUNK_WEIGHTS", 1)
    rng, kind = random.Random(seed), [*BY_BLOCK, "gptq", "awq", "ct"][seed % 12]
    bits, size, rows = rng.choice([5, 6, 7]), rng.choice([-1, 32, 48, 128]), 1
    if "mx" in kind or "nv" in kind:
        size = rng.choice([16, 32]) if kind == "nvfp4" else 16 if "nv" in kind else 32
    elif kind in BY_BLOCK:
        size = -1 if kind == "autofp8" else size
        rows = rng.choice([-1, 1] if kind == "autofp8" else [-1, 1, 48, 128])
    packing = Packing(kind, bits, size, scale_dtype=torch.bfloat16, rows=rows)
    shape = (32 * rng.randint(1, 7), rng.choice([32, 72, 96, 200, 320]))
    stored, expected = pack_linear(
        "x", torch.randn(shape, generator=torch.manual_seed(seed)), packing
    )

    weight = read_back(tmp_path, stored, shape, Settings(kind, bits, size, rows))

    tolerance = 2e-7 if kind == "ct-nvfp4" else 0  # It divides.
    torch.testing.assert_close(weight.dequantize().cpu(), expected, rtol=tolerance, atol=0)


EXPERTS = {"model_type": "mixtral", "num_local_experts": 2}
CASES = {
    "fp8": (
        EXPERTS,
        BLOCKS,
        {"1.self_attn.o_proj": None},
        FP8_CONFIG | {"modules_to_not_convert": ["model.layers.1.self_attn.o_proj"]},
    ),
    "autofp8": (
        {},
        TENSOR,
        {"k_proj": None},
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["k_proj"]},
    ),
    "fbgemm": ({}, Packing("fbgemm"), {}, {"quant_method": "fbgemm_fp8"}),
    "modelopt": (
        EXPERTS,
        NVFP4,
        {"0.self_attn": None, "lm_head": NVFP4},
        modelopt("NVFP4", ignore=["model.layers.0.self_attn*"]),
    ),
    "modelopt mixed": (
        {},
        None,
        {"embed": NVFP4, "0.mlp": MXFP4, "1.mlp": MXFP8, "1.self_attn.v_proj": ROWS},
        modelopt(
            "MIXED_PRECISION",
            quantized_layers={
                "model.embed_tokens": {"quant_algo": "NVFP4"},
                "model.layers.0.mlp": {"quant_algo": "MXFP4"},
                "model.layers.1.mlp": {"quant_algo": "MXFP8"},
                "model.layers.1.self_attn.v_proj": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
            },
        ),
    ),
    "compressed-tensors mixed": (
        {},
        CT_NVFP4,
        {"embed": Packing("ct-int8"), "q_proj": Packing("ct-int8"), "v_proj": None}
        | {"up_proj": CT_MXFP4, "down_proj": Packing("ct", 4, 128), "o_proj": BLOCKS},
        compressed(
            group("nvfp4-pack-quantized", ["Linear"], 4, "float", group_size=16),
            group("int-quantized", ["re:.*q_proj", "Embedding"], 8, "int", strategy="channel"),
            group(None, ["re:.*up_proj"], 4, "float", group_size=32),
            group("pack-quantized", ["re:.*down_proj"], 4, "int", group_size=128, symmetric=False),
            group("float-quantized", ["re:.*o_proj"], 8, "float", block_structure=[48, 128]),
            ignore=["lm_head", "re:.*v_proj"],
        ),
    ),
    "auto_round": (
        {"vocab_size": 320},
        Packing("gptq_v2", 3, 32),
        {
            "lm_head": Packing("gptq_v2", 8, 32),
            "down": Packing("gptq_v2", 6, 128),
            "0.mlp.up": None,
        },
        auto_round(
            "auto_round",
            bits=3,
            extra_config={
                "lm_head": {"bits": 8},
                ".*down_proj.*": {"bits": 6, "group_size": 128},
                "model.layers.0.mlp.up_proj": {"bits": 16},
            },
        ),
    ),
    "auto_gptq": ({}, Packing("grouped", 4, 32), {}, auto_round("auto_round:auto_gptq")),
    "auto_awq": ({}, Packing("awq", 4, 32), {}, auto_round("auto_round:auto_awq")),
}


@pytest.mark.parametrize("case", CASES)
def test_it_runs_as_declared_and_trains(tmp_path, case):
    family, *packing = CASES[case]
    folder = support.save_llama(tmp_path / "model", num_hidden_layers=2, **family)
    twin = pack_folder(folder, *packing)
    assert_runs(folder, load_oracle(twin))
    assert_declared_as_found(folder)
    if case in ("fp8", "modelopt", "compressed-tensors mixed"):
        assert_runs(folder, load_oracle(twin), model_impl="transformers")
    if case in ("fp8", "auto_round") or "mixed" in case:
        assert_trains(folder, twin, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_the_fast_path(tmp_path, case):
    family, *packing = CASES[case]
    support.save_llama(tmp_path, num_hidden_layers=2, initializer_range=0.05, **family)
    oracle, prompt = load_oracle(pack_folder(tmp_path, *packing)), support.random_prompt(40)
    with support.load_in_process(tmp_path, stages=2, dtype="float16", max_batch=2) as model:
        for tokens in (prompt, prompt[:1]):
            expected = support.oracle_logits(oracle, tokens)
            assert support.relative_error(model.logits(tokens), expected) < 2e-2


def test_a_row_of_one_word_has_the_stated_bits(tmp_path):
    stored, expected = pack_linear("x", torch.randn(32, 8), Packing("ct-symmetric", 4))
    weight = read_back(tmp_path, stored, (32, 8), Settings("compressed-tensors", 4))
    assert weight.dequantize().cpu().equal(expected)


def test_negative_scales(tmp_path):
    stored, expected = pack_linear("x", torch.randn(32, 64), Packing("gptq", 4, 32, symmetric=True))
    stored["scales"] = -stored["scales"]
    weight = read_back(tmp_path, stored, (32, 64), Settings(symmetric=True))
    assert weight.dequantize().cpu().equal(-expected)


OLMOE = {"model_type": "olmoe", "num_experts": 3, "num_experts_per_tok": 2, "eos_token_id": 2}
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 3, "num_experts_per_tok": 2}
ENDINGS = {"weight": "", "weight_scale_inv": "_scale_inv"}


@pytest.mark.parametrize(
    ("family", "packing", "settings"),
    [
        (OLMOE, BLOCKS, FP8_CONFIG),  # A block lies across gate_proj and up_proj.
        (OLMOE, Packing("fp8", 8, 32, rows=32), FP8_CONFIG | {"weight_block_size": [32, 32]}),
        (OLMOE, NVFP4, modelopt("NVFP4")),
        (GPT_OSS, NVFP4, modelopt("NVFP4")),
        (GPT_OSS, TENSOR, modelopt("FP8")),
    ],
    ids=range(5),
)
def test_stacked_experts(tmp_path, family, packing, settings):
    """gpt-oss has the inputs first, and its down_proj is square."""
    sizes = {"num_hidden_layers": 2, "intermediate_size": 64, "head_dim": 16}
    oracle = load_oracle(support.save_llama(tmp_path, **sizes | family))
    tensors = oracle.state_dict()
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        matrices = tensors[name].mT if family is GPT_OSS else tensors[name]
        stored, values = zip(*(pack_linear("", x, packing) for x in matrices), strict=True)
        matrices.copy_(torch.stack(values))
        for suffix in stored[0]:
            stack = torch.stack([each[suffix] for each in stored])
            stack = stack.mT if family is GPT_OSS and stack.dim() == 3 else stack
            tensors[name + ENDINGS.get(suffix, f"_{suffix}")] = stack.contiguous()
    save_file(tensors, tmp_path / "model.safetensors")
    support.edit_json(tmp_path / "config.json", quantization_config=settings)
    assert_runs(tmp_path, oracle)


def assert_same_logits(folder, dense, packed, settings):
    """transformers loads the dense tensors."""
    prompt = support.random_prompt(9, vocabulary=100)
    save_file({k: t.contiguous() for k, t in dense.items()}, folder / "model.safetensors")
    is_multimodal = "text_config" in json.loads((folder / "config.json").read_text())
    auto = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    expected = support.oracle_logits(auto.from_pretrained(folder).requires_grad_(False), prompt)
    save_file({k: t.contiguous() for k, t in packed.items()}, folder / "model.safetensors")
    support.edit_json(folder / "config.json", quantization_config=settings)
    with support.load_in_process(folder, max_context=32) as model:
        assert (model.logits(prompt) - expected).abs().max() < 1e-3


def saved_tensors(model_type, folder):
    save_tiny(model_type, folder)
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def test_deepseek_v4_s_layout(tmp_path):
    """Experts are FP4 in int8, scales are `scale`, and its layers need `wo_a` dense."""
    packed = dict(dense := saved_tensors("deepseek_v4", tmp_path))
    for name in filter(re.compile(r"\.(w[123]|wo_[ab]|wq_a)\.weight").search, packed.copy()):
        is_expert = ".experts." in name
        packing = MXFP4 if is_expert else Packing("mxfp8", 8, 32, rows=24)
        stored, dense[name] = pack_linear(name, dense[name], packing)
        packed[name] = stored["weight"].view(torch.int8) if is_expert else stored["weight"]
        packed[name.replace(".weight", ".scale")] = stored["weight_scale"]
    assert any("wo_a.scale" in name for name in packed)
    settings = FP8_CONFIG | {"weight_block_size": [24, 32], "expert_dtype": "fp4"}
    assert_same_logits(tmp_path, dense, packed, settings)


@pytest.mark.parametrize(
    ("model_type", "linears"),
    [("minimax_m3_vl", "gate_proj|up_proj"), ("molmo2", "att_proj|ff_proj")],
)
def test_linears_that_transformers_joins_or_cuts(tmp_path, model_type, linears):
    packed, packings = dict(dense := saved_tensors(model_type, tmp_path)), [NVFP4, BLOCKS, TENSOR]
    for name in packed.copy():
        if found := re.search(rf"(\d+)\.[\w.]+\.({linears})\.weight", name):
            stored, dense[name] = pack_linear(name, dense[name], packings[int(found[1]) % 3])
            packed |= {name.removesuffix("weight") + suffix: t for suffix, t in stored.items()}
    assert len(packed) > len(dense)
    assert_same_logits(tmp_path, dense, packed, FP8_CONFIG)


@pytest.mark.parametrize("packing", [NVFP4, Packing("gptq", 4, 16, order="own")])
def test_a_packed_matrix_that_a_layer_reads_itself(tmp_path, packing):
    packed = dict(dense := saved_tensors("deepseek_v4", tmp_path))
    for name in [name for name in dense if name.endswith("wo_a.weight")]:
        stored, dense[name] = pack_linear(name, packed.pop(name), packing)
        packed |= {name.removesuffix("weight") + suffix: t for suffix, t in stored.items()}
    assert len(packed) > len(dense)
    assert_same_logits(tmp_path, dense, packed, {"quant_method": "gptq", "group_size": 16})


def test_kimi_k2(tmp_path):
    oracle = save_tiny("deepseek_v3", tmp_path)
    support.edit_json(tmp_path / "config.json", model_type="kimi_k2")
    prompt = support.random_prompt(9, vocabulary=100)
    with support.load_in_process(tmp_path, max_context=32) as model:
        assert (model.logits(prompt) - support.oracle_logits(oracle, prompt)).abs().max() < 1e-3


def test_a_stack_that_transformers_transposes(tmp_path):
    packed = dict(dense := saved_tensors("qwen3_vl_moe", tmp_path))
    for name in filter(re.compile(r"experts\.down_proj$").search, packed.copy()):
        pairs = (pack_linear("", x, Packing("fp8", 8, 16, rows=32)) for x in dense[name])
        stored, values = zip(*pairs, strict=True)
        codes, scales = (torch.stack([each[key] for each in stored]).mT for key in stored[0])
        dense[name], packed[name], packed[f"{name}_scale_inv"] = torch.stack(values), codes, scales
    assert len(packed) > len(dense)
    assert_same_logits(tmp_path, dense, packed, FP8_CONFIG | {"weight_block_size": [32, 16]})


def test_gpt_oss_s_gates_apart_are_refused(tmp_path):
    support.save_llama(tmp_path, num_hidden_layers=1, head_dim=16, **GPT_OSS)
    bias = {"model.layers.0.mlp.experts.0.gate_proj.bias": torch.ones(160)}
    save_file(load_file(path := tmp_path / "model.safetensors") | bias, path)
    assert "gate_proj and up_proj apart" in refusal(tmp_path)


def test_modelopt_s_own_file_and_the_note_on_activations(folder, logged):
    twin = pack_folder(folder, NVFP4, {"mlp": None})
    tensors = load_file(folder / "model.safetensors")
    caches = {f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.ones(()) for x in "kv"}
    save_file(tensors | caches, folder / "model.safetensors")
    stated = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "*.mlp.*"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    logged.set_level(logging.INFO, "raysharded")
    assert_runs(folder, load_oracle(twin))
    assert logged.text.count("weight-only") == 1
    assert_declared_as_found(folder)


@pytest.mark.parametrize(
    ("stated", "dense", "packed"),
    [
        ({"dynamic": {"-:.*attn.*": {}}, "lm_head": True}, "self_attn.q_proj", "mlp.up_proj"),
        ({"quant_method": "awq", "modules_to_not_convert": ["gate"]}, "x.gate", "x.gate_proj"),
        ({"quant_method": "mxfp4"}, "self_attn.q_proj", "mlp.experts.{}.down_proj"),
        (FP8_CONFIG | {"ignored_layers": ["model.layers.1.mlp"]}, "mlp.up_proj", "mlp2.up_proj"),
        (modelopt("FP8", ignore=["language_model.model.*.mlp*"]), "mlp.up_proj", "x.q_proj"),
    ],
    ids=range(5),
)
def test_which_linears_the_settings_leave_dense(tmp_path, stated, dense, packed):
    settings = read_settings(tmp_path, {"text_config": {"quantization_config": stated}})
    assert settings.encoding_for(f"model.language_model.layers.1.{dense}", 256) is None
    assert settings.encoding_for(f"model.language_model.layers.1.{packed}", 256)


def only(target):
    return compressed(group("nvfp4-pack-quantized", [target], 4, "float"))


@pytest.mark.parametrize(
    ("stated", "linear"),
    [
        ("backbone.layers.1.mixer.experts.0.up_proj", "model.layers.1.mixer.experts.{}.up_proj"),
        ("re:.*ffn.*(gate|up|down)_proj$", "model.layers.1.mlp.experts.{}.up_proj"),
        (
            "language_model.model.layers.1.block_sparse_moe.experts.0.w3",
            "model.language_model.layers.1.mlp.experts.{}.up_proj",
        ),
    ],
    ids=["nemotron_h", "deepseek_v4", "minimax_m3_vl"],
)
def test_settings_name_linears_as_they_are_stored(tmp_path, stated, linear):
    settings = read_settings(tmp_path, {"quantization_config": only(stated)})
    assert settings.encoding_for(linear, 256) == nvfp4(256)
    assert settings.encoding_for("model.layers.1.self_attn.o_proj", 256) is None


@pytest.mark.parametrize(("more", "group_size"), [({}, 32), ({"moe_quant_algo": "NVFP4"}, 16)])
def test_four_bit_experts_beside_fp8(tmp_path, more, group_size):
    config = {"expert_dtype": "fp4", "quantization_config": FP8_CONFIG | more}
    settings = read_settings(tmp_path, config)
    experts = settings.encoding_for("model.layers.1.mlp.experts.{}.up_proj", 256)
    assert (experts.bits, experts.group_size) == (4, group_size)
    assert settings.encoding_for("model.layers.1.mlp.shared_experts.up_proj", 256).bits == 8


def test_the_settings_that_a_second_quantizer_left_behind(tmp_path):
    first = {"quantization_config": compressed(group("pack-quantized", ["Linear"], 4, "int"))}
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert read_settings(tmp_path, {"text_config": first}).method == "nvfp4"
    assert read_settings(tmp_path, first).method == "compressed-tensors"


def test_a_head_that_is_ignored_under_its_older_name(tmp_path):
    stated = modelopt("NVFP4", ignore=["language_model.lm_head"])
    assert read_settings(tmp_path, {"quantization_config": stated}).scheme_for("lm_head") is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (FP8_CONFIG | {"fmt": "e5m2"}, "'e5m2'"),
        (FP8_CONFIG | {"weight_block_size": [0, 128]}, "malformed"),
        (modelopt("W4A16_AWQ"), "'W4A16_AWQ'"),
        (modelopt("MIXED_PRECISION", quantized_layers={UP: {"quant_algo": "NVFP4_SVD"}}), "_SVD"),
        (auto_round("auto_round:mlx"), "'auto_round:mlx'"),
        (auto_round("auto_round", data_type="mx_int"), "'mx_int'"),
        (auto_round("auto_round", extra_config={UP: {"data_type": "nvfp4_v2"}}), "'nvfp4_v2'"),
        (auto_round("auto_round", rotation_config={"block_size": 32}), "rotation_config"),
        (compressed(group("mxfp6-pack-quantized", ["Linear"], 6, "float")), "'mxfp6"),
        (compressed(group("dense", ["Linear"], 8, "int")), "'dense'"),
    ],
    ids=range(10),
)
def test_unsupported_settings(folder, settings, message):
    support.edit_json(folder / "config.json", quantization_config=settings)
    text = refusal(folder)
    assert message in text and str(folder / "config.json") in text


def with_byte(value):
    def change(tensor):
        tensor = tensor.clone()
        tensor.view(torch.uint8)[-1, -1] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("packing", "suffix", "change", "message"),
    [
        (BLOCKS, "weight", with_byte(0x7F), "NaN"),
        (BLOCKS, "weight", with_byte(0xFF), "NaN"),
        (BLOCKS, "weight", lambda t: t.to(torch.float8_e5m2), "E5M2"),
        (BLOCKS, "weight", lambda t: t.float(), f"holds {UP}.weight_scale_inv"),
        (BLOCKS, "weight_scale_inv", None, f"lack {UP}.weight_scale"),
        (BLOCKS, "weight_scale_inv", lambda t: t[:2], "no block size"),
        (BLOCKS, "weight_scale_inv", lambda t: t / 0, "not finite"),
        (BLOCKS, "weight_scale", lambda _: torch.ones(1), "which one holds"),
        (BLOCKS, "weight_zero_point", lambda _: torch.ones(1), "only symmetric"),
        (NVFP4, "pre_quant_scale", lambda _: torch.ones(64), "ModelOpt's AWQ"),
        (NVFP4, "svdquant_lora_a", lambda _: torch.ones(4, 64), "svdquant_lora_a"),
        (NVFP4, "weight_scale", with_byte(0x7F), "NaN"),
        (NVFP4, "weight_scale", lambda t: t[:, :3], "another model"),
        (NVFP4, "weight_scale_2", None, f"lack {UP}.weight_scale_2"),
        (NVFP4, "weight_scale_2", lambda t: t.repeat(2), "single number"),
        (CT_NVFP4, "weight_global_scale", torch.zeros_like, "not finite"),
        (MXFP4, "weight_scale", with_byte(0xFF), "not finite"),
        (MXFP4, "weight", lambda t: t[:, :16], "another model"),
    ],
    ids=range(18),
)
def test_damaged_tensors(folder, packing, suffix, change, message):
    pack_folder(folder, None, {UP: packing}, FP8_CONFIG)
    tensors = load_file(path := folder / "model.safetensors")
    old = tensors.pop(f"{UP}.{suffix}", None)
    save_file(tensors | ({f"{UP}.{suffix}": change(old).contiguous()} if change else {}), path)
    text = refusal(folder)
    assert message in text and str(path) in text
