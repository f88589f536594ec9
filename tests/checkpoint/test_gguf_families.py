"""GGUF files of each family against transformers, and files that must be refused."""

import copy
import pickle
import random
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from raysharded.checkpoint.containers import read_tensor
from raysharded.checkpoint.gguf.header import read_header
from raysharded.checkpoint.gguf.model import config_of, entries_of
from raysharded.errors import InputError
from raysharded.kernels.quantized import QuantizedWeight
from raysharded.models.config import modernize
from raysharded.models.registry import describe
from tests.checkpoint import gguf_models
from tests.checkpoint.gguf_converter import convert
from tests.checkpoint.gguf_models import FAMILIES, mixed_types, write
from tests.models.conformance import PROMPTS, TOLERANCE, peft_adapter, save_random
from tests.support import load_in_process, oracle_logits, refusal
from tests.training import reference

COVERED = [
    *("llama", "llama with biases", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5"),
    *("qwen3_5_moe", "falcon 40B", "gpt_oss", "gemma4 small", "gemma4 mixture", "glm4_moe"),
    *("deepseek_v3", "minimax_m2", "qwen4_exp"),
]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    made = {}

    def make(family):
        if family not in made:
            made[family] = save_random(tmp_path_factory.mktemp("model"), FAMILIES[family])
        return made[family]

    return make


def pack(path, model, edit=lambda metadata, tensors: None, types=mixed_types):
    """Returns transformers' model with the file's values."""
    converted = [convert(model), convert(gguf_models.numbered(model))]
    for each in converted:
        edit(*each)
    (metadata, tensors), (_, numbers) = converted
    write(path, metadata, tensors, types(tensors))
    return gguf_models.with_values_of(path, numbers, model)


def assert_same_logits(path, oracle, **options):
    with load_in_process(path, max_context=64, **options) as ours:
        error = ours.logits(PROMPTS[0]) - oracle_logits(oracle, PROMPTS[0])
        assert error.abs().max() < TOLERANCE
        return ours._runtime.checkpoint


def mapped(header):
    return entries_of(header, describe(modernize(config_of(header)), str(header.path)))


def merge(tensors, merged, *parts, axis=0):
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        pieces = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        tensors[name.replace(parts[0], merged)] = np.concatenate(pieces, axis)


@pytest.mark.parametrize("family", COVERED)
def test_a_mix_of_types_matches_transformers(model_of, family, tmp_path):
    oracle = pack(tmp_path / "model.gguf", model_of(family))
    assert_same_logits(tmp_path / "model.gguf", oracle, stages=2)


@pytest.mark.parametrize(("family", "reorders_input"), [("qwen3_5", True), ("qwen3_5_moe", False)])
def test_merged_tensors_and_a_prediction_layer(model_of, family, reorders_input, tmp_path):
    def edit(metadata, tensors):
        merge(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
        merge(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
        merge(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        merge(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)
        name = metadata["general.architecture"]
        metadata |= {f"{name}.block_count": 3, f"{name}.nextn_predict_layers": 1}
        tensors["blk.2.nextn.enorm.weight"] = np.ones(64, np.float32)

    def types(tensors):
        return dict.fromkeys(mixed_types(tensors), Type.Q4_0)

    oracle = pack(tmp_path / "model.gguf", model_of(family), edit, types)
    entries = assert_same_logits(tmp_path / "model.gguf", oracle).files.entries
    assert "model.layers.0.linear_attn.out_proj.ggml_Q4_0" in entries
    assert ("model.layers.0.linear_attn.out_proj.input_order" in entries) == reorders_input


def test_qwen4_keeps_its_ngram_table_packed(model_of, tmp_path):
    def edit(metadata, tensors):
        for block in ("attn", "ffn"):
            merge(tensors, f"hc_{block}_down_inject", f"hc_{block}_down", f"hc_{block}_inject")

    def types(tensors):
        return dict.fromkeys(mixed_types(tensors), Type.Q8_0)

    oracle = pack(path := tmp_path / "model.gguf", model_of("qwen4_exp"), edit, types)
    with load_in_process(path, max_context=64) as ours:
        assert (ours.logits(PROMPTS[0]) - oracle_logits(oracle, PROMPTS[0])).abs().max() < TOLERANCE
        [embedding] = ours._runtime.executor.stages[0].model.ngram_embeddings()
        assert isinstance(embedding._table, QuantizedWeight)


def test_mistral_small_runs_and_ministral_is_refused(model_of, tmp_path):
    def edit(metadata, tensors):
        for key in [*metadata]:
            metadata[key.replace("llama.", "mistral3.")] = metadata.pop(key)
        metadata["general.architecture"] = "mistral3"

    path = tmp_path / "model.gguf"
    assert_same_logits(path, pack(path, model_of("llama"), edit))
    metadata, tensors = gguf_models.read(path)
    write(path, metadata | {"mistral3.attention.temperature_scale": 0.1}, tensors)
    assert "Ministral 3" in refusal(path)


def test_the_first_files_of_mixtral(model_of, tmp_path):
    def edit(metadata, tensors):
        for name in [name for name in tensors if "_exps" in name]:
            for expert, values in enumerate(tensors.pop(name)):
                tensors[name.replace("_exps", f".{expert}")] = values

    path = tmp_path / "model.gguf"
    assert_same_logits(path, pack(path, model_of("mixtral"), edit))


def test_the_first_files_of_deepseek(model_of, tmp_path):
    def edit(metadata, tensors):
        for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
            metadata[key] = metadata.pop(f"{key}_mla")
        for block in ("blk.0", "blk.1"):
            keys, values = (tensors.pop(f"{block}.attn_{x}_b.weight") for x in "kv")
            whole = np.concatenate((keys.swapaxes(1, 2), values), 1)
            tensors[f"{block}.attn_kv_b.weight"] = whole.reshape(-1, whole.shape[2])

    path = tmp_path / "model.gguf"
    assert_same_logits(path, pack(path, model_of("deepseek_v3"), edit))


def test_gpt_oss_keeps_its_experts_packed_and_takes_adapters_on_them(model_of, tmp_path):
    def types(tensors):
        return {name: Type.MXFP4 for name in tensors if name.endswith("_exps.weight")}

    oracle = pack(path := tmp_path / "model.gguf", model_of("gpt_oss"), types=types)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    adapted = peft_adapter(oracle, tmp_path, target_modules=["q_proj"], target_parameters=stacks)
    with load_in_process(path, adapter={"a": tmp_path}, max_context=64) as ours:
        error = ours.logits(PROMPTS[0], adapter="a") - oracle_logits(adapted, PROMPTS[0])
        assert error.abs().max() < TOLERANCE
        assert (
            "model.layers.0.mlp.experts.3.gate_up_proj.ggml_MXFP4" in ours._runtime.checkpoint.files
        )


def test_absent_biases_are_zero_and_packed_vectors_are_dequantized(model_of, tmp_path):
    model, path = copy.deepcopy(model_of("llama with biases")), tmp_path / "model.gguf"
    model.model.layers[1].self_attn.o_proj.bias.zero_()
    metadata, tensors = convert(model)
    del tensors["blk.1.attn_output.bias"]
    write(
        path,
        metadata,
        tensors,
        dict.fromkeys(("output_norm.weight", "blk.0.attn_k.bias"), Type.Q4_0),
    )
    rounded = {name: torch.tensor(values) for name, values in gguf_models.read(path)[1].items()}
    model.model.norm.weight.copy_(rounded["output_norm.weight"])
    in_pairs = rounded["blk.0.attn_k.bias"].view(2, -1, 2)
    model.model.layers[0].self_attn.k_proj.bias.copy_(in_pairs.mT.flatten())
    assert_same_logits(path, model)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_training_gives_pefts_losses_and_an_adapter_for_transformers(model_of, family, tmp_path):
    def types(tensors):
        return dict.fromkeys(mixed_types(tensors), Type.Q5_1)

    oracle = pack(tmp_path / "model.gguf", model_of(family), types=types)
    rows, run = reference.random_rows(4), {"steps": 2, "batch_size": 2, "lr": 3e-3}
    with load_in_process(tmp_path / "model.gguf", stages=2) as ours:
        ours.finetune(rows, tmp_path / "start", steps=1, batch_size=1, lr=0)
        result = ours.finetune(rows, tmp_path / "end", name="new", **run)
        peft = reference.with_adapter(copy.deepcopy(oracle), tmp_path / "start", True)
        assert result.losses == pytest.approx(
            reference.train(peft.eval(), rows, **run)[0], abs=1e-4
        )
        expected = oracle_logits(reference.with_adapter(oracle, tmp_path / "end"), PROMPTS[0])
        assert (ours.logits(PROMPTS[0], adapter="new") - expected).abs().max() < TOLERANCE


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "falcon 40B", "gpt_oss", "deepseek_v3"])
def test_entries_can_be_pickled_and_read_in_any_chunks(model_of, family, tmp_path):
    metadata, tensors = convert(model_of(family))
    path = write(tmp_path / "model.gguf", metadata, tensors, mixed_types(tensors))

    def read(entry):
        return entry.assemble(lambda piece: read_tensor(path, piece))

    for entry in pickle.loads(pickle.dumps(mapped(read_header(path)))).values():
        chunks = [read(entry.slice(start, start + 37)) for start in range(0, entry.shape[0], 37)]
        whole = read(entry)
        assert (whole.shape, whole.dtype) == (entry.shape, entry.dtype)
        assert torch.cat(chunks).equal(whole)
        assert all(piece.extent.stop <= path.stat().st_size for piece in entry.stored())


ONES = np.ones((64, 256), np.float32)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"general.architecture": "rwkv7"}, "architecture 'rwkv7'"),
        ("llama", {"llama.block_count": None}, "llama.block_count is absent"),
        ("llama", {"llama.block_count": 2**30}, "llama.block_count is 1073741824"),
        ("llama", {"llama.block_count": 3}, "lacks blk.2."),
        ("llama", {"llama.block_count": 1}, "holds 'blk.1."),
        ("llama", {"llama.attention.head_count": "four"}, "head_count is 'four'"),
        ("llama", {"llama.attention.head_count": [4, 2]}, "head_count is [4, 2]"),
        ("llama", {"llama.attention.head_count_kv": 1}, "blk.0.attn_k.weight as [64, 64]"),
        ("llama", {"llama.attention.causal": False}, "attention.causal"),
        ("llama", {"llama.pooling_type": 3}, "embedding"),
        ("llama", {"llama.rope.scaling.type": "longrope"}, "'longrope'"),
        ("llama", {"llama.rope.scaling.attn_factor": 1.5}, "attn_factor is 1.5"),
        ("llama", {"llama.rope.dimension_count": 16}, "rope_freqs.weight as [16]"),
        ("llama", {"prism.hadamard.version": 1}, "prism.hadamard"),
        ("llama", {"rope_freqs.weight": 0 * ONES[0, :16]}, "not all positive"),
        ("llama", {"blk.0.ffn_up.scale": ONES[0, :1]}, "holds 'blk.0.ffn_up.scale'"),
        ("llama", {"blk.1.ffn_norm.weight": None}, "lacks blk.1.ffn_norm.weight"),
        ("llama", {"blk.0.ffn_up.weight": Type.TQ1_0}, "blk.0.ffn_up.weight as TQ1_0"),
        ("mixtral", {"blk.0.ffn_up_exps.weight": ONES}, "ffn_up_exps.weight as [64, 256]"),
        ("deepseek_v3", {"deepseek2.expert_gating_func": 1}, "sigmoid"),
        ("deepseek_v3", {"deepseek2.attention.temperature_scale": 0.5}, "temperature_scale"),
        ("deepseek_v3", {"blk.0.attn_k_b.weight": ONES}, "attn_k_b.weight as [64, 256]"),
        ("qwen3_5", {"qwen35.ssm.conv_kernel": 99}, "transformers' layers"),
    ],
)
def test_refusals_name_the_file_and_the_cause(model_of, family, changes, message, tmp_path):
    (metadata, tensors), types = convert(model_of(family)), {}
    for name, value in changes.items():
        if isinstance(value, Type):
            tensors[name], types[name] = ONES, value
        elif value is None:
            del (tensors if name in tensors else metadata)[name]
        else:
            (tensors if isinstance(value, np.ndarray) else metadata)[name] = value
    said = refusal(write(tmp_path / "model.gguf", metadata, tensors, types))
    assert message in said and str(tmp_path / "model.gguf") in said


def test_a_merged_tensor_with_rows_to_spare_is_refused(model_of, tmp_path):
    metadata, tensors = convert(model_of("qwen3"))
    merge(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
    tensors["blk.1.attn_qkv.weight"] = np.ones((260, 64), np.float32)
    said = refusal(write(tmp_path / "model.gguf", metadata, tensors))
    assert "blk.1.attn_qkv.weight as [260, 64]" in said and "4 fewer rows" in said


ODD_VALUES = [
    None,
    0,
    1,
    3,
    -1,
    2**12,
    2**20,
    2**40,
    0.5,
    1e38,
    float("nan"),
    True,
    "x",
    [],
    [0, 9],
]


def damaged(header, chance):
    """With one key or tensor changed."""
    metadata, tensors = dict(header.metadata), dict(header.tensors)
    name = chance.choice([*tensors])
    if chance.random() < 0.7:
        key = chance.choice([key for key in metadata if not key.startswith("tokenizer")])
        metadata[key] = chance.choice(ODD_VALUES)
    elif chance.random() < 0.3:
        del tensors[name]
    else:
        sizes = [32, 64, 2**40, *tensors[name].shape]
        shape = tuple(chance.choices(sizes, k=chance.randint(1, 4)))
        tensors[name] = tensors[name]._replace(shape=shape)
    metadata = {key: value for key, value in metadata.items() if value is not None}
    return replace(header, metadata=metadata, tensors=tensors)


@pytest.mark.parametrize("family", COVERED)
def test_odd_metadata_is_mapped_or_refused_quickly(model_of, family, tmp_path):
    header = read_header(write(tmp_path / "model.gguf", *convert(model_of(family))))
    chance = random.Random(family)
    for _ in range(20):
        start = time.process_time()
        with suppress(InputError):
            mapped(damaged(header, chance))
        assert time.process_time() - start < 5
