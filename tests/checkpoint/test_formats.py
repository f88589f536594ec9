"""Every quantized format, in shapes and combinations beyond those of the outside checkpoints."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from raysharded.checkpoint import loader
from raysharded.checkpoint.formats import identify
from raysharded.checkpoint.formats.base import Matrix
from raysharded.checkpoint.formats.settings import Settings
from raysharded.checkpoint.locate import Source
from raysharded.checkpoint.storage import Storage
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.layers.weights import LinearSpec
from tests import support
from tests.checkpoint.packers import Packing, pack_folder, pack_linear, stream
from tests.support import assert_matches, load_in_process, load_oracle, refusal

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def read_back(folder, stored, shape, settings):
    save_file({f"x.{k}": t.contiguous() for k, t in stored.items()}, folder / "x.safetensors")
    files = TensorFiles.open(Source("", folder), ["x.safetensors"])
    storage = Storage({"x": identify(Matrix(files, "x", *shape), settings)}, "", "")
    weights = loader.FileWeights(files, None, storage, support.DEVICE, torch.float32)
    [weight] = weights.matrices(LinearSpec(("x",), shape[:1], shape[1]))
    return weight


@pytest.mark.parametrize("seed", range(80))
def test_reading_loses_nothing(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(loader, "_CHUNK_WEIGHTS", 1)
    rng = random.Random(seed)
    kind = ["early", "grouped", "gptq", "gptq_v2", "awq", "ct", "ct-symmetric", "int8"][seed % 8]
    packing = Packing(
        kind,
        bits=4 if kind == "awq" else rng.choice([2, 3, 4, 8]),
        group=-1 if kind == "early" else rng.choice([-1, 16, 32, 48, 128, 1024]),
        order=rng.choice([None, "own"]) if kind.startswith(("gptq", "ct")) else None,
        scale_dtype=rng.choice([torch.float16, torch.bfloat16, torch.float32]),
    )
    shape = (8 * rng.randint(2, 20), rng.choice([32, 72, 96, 200, 320]))
    stored, expected = pack_linear(
        "x", torch.randn(shape, generator=torch.manual_seed(seed)), packing
    )
    settings = Settings(group_size=packing.group, gptq_version=2 if kind == "gptq_v2" else 1)

    weight = read_back(tmp_path, stored, shape, settings)

    exact = kind not in ("early", "int8")  # Those two divide in float32.
    torch.testing.assert_close(
        weight.dequantize().cpu(), expected, rtol=0, atol=0 if exact else 2e-6
    )
    assert weight.encoding.bits == (8 if kind == "int8" else packing.bits)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "block", "storage"),
    [((200, 128), 64, torch.uint8), ((130, 96), 256, torch.bfloat16), ((67, 77), 64, torch.uint8)],
)
def test_four_bit_states_of_bitsandbytes(
    tmp_path, kind, nested, shape, block, storage, monkeypatch
):
    functional = pytest.importorskip("bitsandbytes.functional")
    monkeypatch.setattr(loader, "_CHUNK_WEIGHTS", 1)
    dense = torch.randn(shape, generator=torch.manual_seed(0)).to(support.DEVICE)
    settings = {"blocksize": block, "compress_statistics": nested, "quant_type": kind}
    packed, state = functional.quantize_4bit(dense, **settings)
    stored = {f"weight.{name}": t.cpu() for name, t in state.as_dict(packed=True).items()}
    state.shape = torch.Size([1, dense.numel()])  # It misreads rows that end inside a block.
    expected = functional.dequantize_4bit(packed, state).view(shape)
    stored["weight"] = packed.cpu().flatten().view(storage)[:, None]
    torch.testing.assert_close(
        read_back(tmp_path, stored, shape, Settings()).dequantize(), expected
    )


def test_a_model_that_transformers_saved_in_fp4(tiny, folder):
    pytest.importorskip("bitsandbytes")
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="fp4")
    saved = AutoModelForCausalLM.from_pretrained(
        tiny, quantization_config=settings, dtype="float32", use_kernels=False
    )
    saved.save_pretrained(folder)
    with load_in_process(folder, stages=2) as model:
        assert_matches(model, load_oracle(tiny, support.through_bitsandbytes("fp4")))


@pytest.mark.parametrize(
    "packing",
    [
        Packing("early", scale_dtype=torch.float32),
        Packing("early", bits=3),
        Packing("grouped", group=32, scale_dtype=torch.float32),
        Packing("grouped", group=128),  # Only the MLP has groups, and its last one is short.
        Packing("grouped", group=40),
        Packing("gptq", group=32, order="own"),
        Packing("gptq", bits=8, group=128, order="shared"),
    ],
    ids=range(7),
)
def test_early_files_need_no_settings(tiny, folder, packing):
    oracle = load_oracle(pack_folder(folder, packing))
    torch.save(load_file(folder / "model.safetensors"), folder.parent / "llama-4bit.pt")
    with load_in_process(tiny, weights=folder.parent / "llama-4bit.pt", stages=2) as model:
        assert_matches(model, oracle)


@pytest.mark.parametrize("kind", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("where", ["config.json", "quantize_config.json", "quant_config.json"])
def test_the_config_tells_gptq_s_versions_apart(tiny, folder, kind, where):
    oracle = load_oracle(pack_folder(folder, Packing(kind, group=32)))
    if where != "config.json":
        shutil.copy(tiny / "config.json", folder)
        (folder / where).write_text(json.dumps({"bits": 4, "format": kind}), encoding="utf-8-sig")
    with load_in_process(folder) as model:
        assert_matches(model, oracle)


@pytest.mark.parametrize("kinds", [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_the_settings_beside_a_file_are_its_own(tiny, tmp_path, kinds):
    first, second = (shutil.copytree(tiny, tmp_path / kind) for kind in kinds)
    pack_folder(first, Packing(kinds[0], group=32))
    oracle = load_oracle(pack_folder(second, Packing(kinds[1], group=32)))
    with load_in_process(first, weights=second / "model.safetensors") as model:
        assert_matches(model, oracle)


def test_a_version_that_cannot_be_trusted(folder):
    pack_folder(folder, Packing("grouped", group=32))
    (path := folder / "quantize_config.json").write_text('{"bits": 8, "format": "gptq_v2"}')
    assert f"other bits or groups than {path}" in refusal(folder)
    support.edit_json(folder / "config.json", quantization_config={"checkpoint_format": "gptq"})
    assert "both gptq and gptq_v2" in refusal(folder)


def test_int8_in_a_gpu_s_tiling(folder):
    pack_folder(folder, Packing("int8"))
    tensors = load_file(folder / "model.safetensors")
    for stated in ("col_turing", torch.tensor(2, dtype=torch.uint8)):
        torch.save(tensors | {f"{UP}.weight_format": stated}, folder / "old.bin")
        assert "one GPU's tiling" in refusal(folder, weights=folder / "old.bin")


@pytest.mark.parametrize(("kind", "suffix"), [("gptq", "g_idx"), ("ct", "weight_g_idx")])
def test_act_order_with_one_order_missing(folder, kind, suffix):
    pack_folder(folder, Packing(kind, group=32, order="own"))
    tensors = load_file(folder / "model.safetensors")
    del tensors[f"{UP}.{suffix}"]
    save_file(tensors, folder / "model.safetensors")
    assert f"lack {UP}.{suffix}" in refusal(folder)


def test_symmetric_version_2_is_known_without_its_config(tiny, folder):
    pack_folder(folder, Packing("gptq_v2", group=32))
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("qzeros")]:
        tensors[name] = torch.full_like(tensors[name], 0x88888888 - 2**32)
    save_file(tensors, folder / "model.safetensors")
    with load_in_process(folder) as model:
        expected = model.logits([5, 6])
    shutil.copy(tiny / "config.json", folder)
    with load_in_process(folder) as model:
        assert model.logits([5, 6]).equal(expected)


def as_gptqmodel_wrote(words, bits):
    """Its export from version 2 to version 1, up to release 6."""
    words = words.clone()
    if bits != 3:
        return words - int(f"{1:0{bits}b}" * (32 // bits), 2)
    for start, ones in enumerate(("001" * 10 + "00", "100" * 10 + "10", "010" * 10 + "01")):
        words[:, start::3] -= torch.tensor(int(ones, 2)).int()
    return words


def rewrite_zeros(folder, change, **settings):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tensors |= {name: change(name, t) for name, t in tensors.items() if name.endswith("qzeros")}
    save_file(tensors, folder / "model.safetensors")
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    support.edit_json(folder / "config.json", quantization_config=stated | settings)


def assert_same_logits(folder, expected):
    with load_in_process(folder) as model:
        assert (model.logits([5, 6, 7]) - expected).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("quantizer", "bits", "own_bits"),
    [
        ("gptqmodel:0.9.11", 3, 3),
        (["optimum:1.24.0", "gptqmodel:6.0.3"], 3, 4),
        (["gptqmodel:2.2.0-dev"], 4, 3),
        (["gptqmodel:7.3.1"], 4, 8),
    ],
)
def test_zero_points_of_older_gptqmodel(folder, quantizer, bits, own_bits):
    twin = pack_folder(folder, Packing("gptq_v2", bits, 32), {UP: Packing("gptq_v2", own_bits, 32)})
    settings = {"checkpoint_format": "gptq", "sym": False, "meta": {"quantizer": quantizer}}
    rewrite_zeros(folder, lambda _, words: as_gptqmodel_wrote(words, bits), **settings)
    assert_same_logits(folder, support.oracle_logits(load_oracle(twin), [5, 6, 7]))


@pytest.mark.parametrize(("quantizer", "own_bits"), [("7.0.0", 3), ("7.3.2", 4), ("10.0.0", 8)])
def test_zero_points_of_later_gptqmodel(folder, quantizer, own_bits):
    twin = pack_folder(folder, Packing("gptq", 3, 32), {UP: Packing("gptq", own_bits, 32)})
    rewrite_zeros(folder, lambda _, words: words, meta={"quantizer": [f"gptqmodel:{quantizer}"]})
    assert_same_logits(folder, support.oracle_logits(load_oracle(twin), [5, 6, 7]))


def test_zero_points_that_gptqmodel_spoilt_are_refused(folder):
    pack_folder(folder, Packing("gptq", 3, 32), {UP: Packing("gptq", 4, 32)})
    rewrite_zeros(folder, lambda _, words: words, sym=False, meta={"quantizer": "gptqmodel:7.1.0"})
    assert "GPTQModel 7.0 to 7.3.1" in support.refusal(folder)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("stored", ["the middle", "nothing", "gptqmodel's"])
def test_symmetric_zero_points_are_the_middle_whatever_is_stored(folder, bits, stored):
    """But for a linear that `dynamic` makes asymmetric."""
    twin = pack_folder(
        folder, Packing("gptq", bits, 32, symmetric=True), {UP: Packing("gptq", bits, 32)}
    )

    def change(name, words):
        middle = stream(
            torch.full((len(words), words.shape[1] * 32 // bits), 2 ** (bits - 1)), bits
        )
        forms = {"the middle": middle, "nothing": 0 * middle}
        return words if UP in name else forms.get(stored, as_gptqmodel_wrote(middle, bits))

    dynamic = {f"+:{UP}": {"sym": False}, "-:lm_head": {}}
    rewrite_zeros(folder, change, checkpoint_format="gptq", sym=True, dynamic=dynamic)
    assert_same_logits(folder, support.oracle_logits(load_oracle(twin), [5, 6, 7]))


MIXED = {
    "layers.0.": None,
    "k_proj": None,
    "layers.2.mlp.up_proj": Packing("gptq", bits=8, group=64),
    "experts.1.w2": None,
    "lm_head": Packing("gptq", group=32),
}
FALCON = {"model_type": "falcon", "new_decoder_architecture": True, "num_kv_heads": 2, "bias": True}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 3}
COMBINATIONS = [
    ({"vocab_size": 320}, Packing("gptq", group=32, order="shared"), MIXED),
    (MIXTRAL | {"vocab_size": 320}, Packing("gptq", group=32), MIXED),
    (MIXTRAL, Packing("gptq", group=32, order="own"), {}),
    (FALCON, Packing("awq", group=32), {}),
    (FALCON, Packing("ct", group=32, order="own"), {}),
]


@pytest.mark.parametrize(("family", "packing", "exceptions"), COMBINATIONS, ids=range(5))
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.gpu)])
def test_combinations(tmp_path, family, packing, exceptions, dtype):
    support.save_llama(tmp_path, initializer_range=0.05, **family)
    oracle, prompt = (
        load_oracle(pack_folder(tmp_path, packing, exceptions)),
        support.random_prompt(40),
    )
    with load_in_process(tmp_path, stages=2, dtype=dtype, max_batch=2) as model:
        expected = support.oracle_logits(oracle, prompt)
        error = support.relative_error(model.logits(prompt), expected)
        assert error < (1e-4 if dtype == "float32" else 2e-2)


def test_dense_layers_stay_dense_and_like_parts_are_joined(tmp_path, logged):
    family, packing, exceptions = COMBINATIONS[0]
    pack_folder(support.save_llama(tmp_path, **family), packing, exceptions)
    with load_in_process(tmp_path, quantize="nf4") as model:
        layers = model._runtime.executor.stages[0].model.layers
        kinds = [[torch.is_tensor(m) for m in layers[i].self_attn.qkv_proj.matrices] for i in "01"]
        assert kinds == [[True], [False, True, False]]
        assert [len(layers[i].mlp.gate_up_proj.matrices) for i in "12"] == [1, 2]
    assert "used as they are stored" in logged.text


def test_wbits_and_groupsize_are_checked(folder):
    pack_folder(folder, Packing("grouped", bits=3, group=128))
    load_in_process(folder, wbits=3, groupsize=128).close()
    path = folder / "model.safetensors"
    assert f"--wbits is 4, but {path} has 3-bit weights" in refusal(folder, wbits=4)
    for wrong in (-1, 32):
        assert f"is {wrong}, but {path} has groups of 128" in refusal(folder, groupsize=wrong)


def compressed(**weights):
    groups = {"group_0": {"weights": {"num_bits": 4} | weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "checkpoint_format": "gptq_v3"}, "format 'gptq_v3'"),
        ({"bits": 4, "is_marlin_format": True}, "format 'marlin'"),
        ({"quant_method": "gptq", "bits": 5}, "bits 5"),
        ({"quant_method": "gptq", "bits": "many"}, "malformed"),
        ({"quant_method": "awq", "version": "GEMV"}, "version 'gemv'"),
        ({"quant_method": "hqq"}, "quant_method 'hqq'"),
        (compressed() | {"format": "marlin-24"}, "'marlin-24'"),
        (compressed(type="float"), "type 'float'"),
        (compressed() | {"transform_config": {"u": 1}}, "transform_config"),
    ],
    ids=range(9),
)
def test_unsupported_settings(folder, settings, message):
    support.edit_json(folder / "config.json", quantization_config=settings)
    text = refusal(folder)
    assert message in text and str(folder / "config.json") in text


@pytest.mark.parametrize(
    ("kind", "suffix", "change", "message"),
    [
        ("gptq", "g_idx", torch.zeros_like, "evenly among 2 groups"),
        ("gptq", "g_idx", lambda t: t * 7, "evenly among 2 groups"),
        ("gptq", "qzeros", None, f"lack {UP}.qzeros"),
        ("gptq", "qweight", lambda t: t.view(torch.int16), "GEMV-fast"),
        ("gptq", "scales", lambda t: t / 0, "scales that are not finite"),
        ("grouped", "bias", lambda t: t + 1, f"holds {UP}.bias"),
        ("early", "zeros", lambda t: t * torch.nan, "not finite"),
        ("ct", "weight_zero_point", None, f"lack {UP}.weight_zero_point"),
        ("int8", "SCB", None, f"{UP}.weight as int8"),
    ],
    ids=range(9),
)
def test_damaged_tensors(folder, kind, suffix, change, message):
    pack_folder(folder, Packing(kind, group=-1 if kind == "early" else 32))
    tensors = load_file(path := folder / "model.safetensors")
    old = tensors.pop(f"{UP}.{suffix}")
    save_file(tensors | ({f"{UP}.{suffix}": change(old)} if change else {}), path)
    text = refusal(folder)
    assert message in text and str(path) in text


def test_mlx_is_refused_by_name(folder):
    tensors = load_file(path := folder / "model.safetensors")
    words = torch.zeros(160, 8, dtype=torch.uint32)
    tables = {f"{UP}.{suffix}": torch.ones(160, 2) for suffix in ("scales", "biases")}
    save_file(tensors | tables | {f"{UP}.weight": words}, path)
    support.edit_json(folder / "config.json", quantization_config={"group_size": 32, "bits": 4})
    assert f"{path} is in MLX format" in refusal(folder)


@pytest.mark.parametrize("kind", ["early", "grouped", "gptq", "awq", "ct", "int8"])
@pytest.mark.parametrize("width", [80, 128, 320])
def test_weights_that_do_not_fit_the_config(folder, kind, width):
    pack_folder(folder, Packing(kind, group=-1 if kind == "early" else 32))
    support.edit_json(folder / "config.json", intermediate_size=width)
    text = refusal(folder)
    assert "belong to another model" in text and f"{folder / 'model.safetensors'} stores" in text
