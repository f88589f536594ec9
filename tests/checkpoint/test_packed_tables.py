"""Packed heads and embeddings, as stored and from `--quantize-rest`, against transformers."""

import json
import shutil

import pytest
import torch
from gguf import GGMLQuantizationType, quants
from safetensors.torch import load_file, save_file

from raysharded import InputError, ShardedModel
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.quantize import REST, Quantization
from raysharded.config import LoadOptions
from raysharded.kernels.quantized import QuantizedWeight
from raysharded.launch import Launcher
from raysharded.training.snapshots import read_state
from tests import support
from tests.checkpoint.packers import Packing, pack_folder
from tests.models import test_gemma4, test_qwen4
from tests.models.conformance import assert_matches, save_random
from tests.planning.plans import CONFIGS
from tests.planning.test_memory import SHAPE, check_stages
from tests.support import load_in_process, load_oracle, save_adapter, save_llama
from tests.training import reference

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def pack_tables(folder, kinds):
    """With the gguf package. `folder / "dense"` gets the values that the result stands for."""
    shutil.copytree(folder, twin := folder / "dense")
    dense = load_file(folder / "model.safetensors")
    packed = dict(dense)
    for name, kind in kinds.items():
        blocks = quants.quantize(packed.pop(f"{name}.weight").numpy(), GGMLQuantizationType[kind])
        packed[f"{name}.ggml_{kind}"] = torch.from_numpy(blocks)
        values = quants.dequantize(blocks, GGMLQuantizationType[kind])
        dense[f"{name}.weight"] = torch.from_numpy(values)
    save_file(packed, folder / "model.safetensors")
    save_file(dense, twin / "model.safetensors", {"format": "pt"})
    return twin


def small_llama(folder, tied, **settings):
    return save_llama(folder, num_hidden_layers=2, tie_word_embeddings=tied, **settings)


def through_rest(weight):
    return QuantizedWeight.pack(
        REST.encoding_for(weight.shape[1]), *REST.unpacked(weight)
    ).dequantize()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_they_match_over_any_split(tmp_path, tied, model_impl):
    kinds = {EMBEDDING: "Q4_0"} | ({} if tied else {HEAD: "Q5_1"})
    oracle = load_oracle(pack_tables(small_llama(tmp_path, tied), kinds))
    for stages in (1, 2):
        options = LoadOptions(model=tmp_path, dtype="float32", stages=stages, model_impl=model_impl)
        runtime = Launcher(options).start(in_process=True, self_check=False)
        with ShardedModel(runtime) as model:
            support.assert_matches(model, oracle)


@pytest.mark.parametrize("stages", [1, 2])
def test_a_tied_matrix_is_held_packed_and_once_on_a_stage(tmp_path, stages):
    pack_tables(small_llama(tmp_path, True, vocab_size=4096, **SHAPE), {EMBEDDING: "Q8_0"})
    stored = sum(x.nbytes for x in load_file(tmp_path / "model.safetensors").values())
    planned = check_stages(tmp_path, stages=stages, quantize="none", steps=False)
    assert planned == stored + (stages - 1) * 4096 * 128 // 32 * 34


def test_a_packed_head_beside_a_dense_embedding_unties_them(tmp_path):
    twin = pack_tables(small_llama(tmp_path, False), {HEAD: "Q4_0"})
    support.edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    with load_in_process(tmp_path) as model:
        support.assert_matches(model, load_oracle(twin))


def test_gemmas_per_layer_table(tmp_path):
    save_random(tmp_path, test_gemma4.SMALL)
    twin = pack_tables(tmp_path, {EMBEDDING: "Q8_0", f"{EMBEDDING}_per_layer": "Q4_1"})
    with load_in_process(tmp_path, stages=2) as model:
        assert_matches(model, load_oracle(twin))


def test_a_table_in_the_hosts_memory(tmp_path):
    text = test_qwen4.MIXTURE | {"ple_embed_dim": 128}
    oracle = save_random(tmp_path, test_qwen4.TestQwen4.settings | {"text_config": text})
    [(name, table)] = (x for x in oracle.named_parameters() if "ngram_embedding." in x[0])
    tensors = load_file(tmp_path / "model.safetensors")
    tensors = {key: value for key, value in tensors.items() if ".shard_" not in key}
    save_file(tensors | {name: table.data}, tmp_path / "model.safetensors")
    twin = pack_tables(tmp_path, {name.removesuffix(".weight"): "Q4_0"})
    table.copy_(load_file(twin / "model.safetensors")[name])
    with load_in_process(tmp_path) as model:
        assert_matches(model, oracle)


def test_training_through_a_packed_head_gives_pefts_losses(tmp_path):
    twin = pack_tables(small_llama(tmp_path / "model", True), {EMBEDDING: "Q4_0"})
    save_adapter(twin, tmp_path / "start", target_modules=["v_proj", "down_proj"])
    oracle = reference.with_adapter(load_oracle(twin), tmp_path / "start", trainable=True)
    rows, run = reference.random_rows(8), {"steps": 4, "batch_size": 4, "lr": 3e-3}
    losses, _ = reference.train(oracle, rows, **run)
    with load_in_process(twin.parent, stages=2) as model:
        result = model.finetune(rows, tmp_path / "out", adapter=tmp_path / "start", **run)
    assert result.losses == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_an_adapters_copy_must_be_of_what_was_packed(tmp_path, kind):
    folder, adapter = small_llama(tmp_path / "model", False), tmp_path / "adapter"
    save_adapter(folder, adapter, target_modules=["v_proj", HEAD])
    twin = pack_tables(folder, {EMBEDDING: kind, HEAD: kind})
    with load_in_process(folder, adapter={"a": adapter}) as model:
        tensors = load_file(path := adapter / "adapter_model.safetensors")
        save_file({key: x for key, x in tensors.items() if "lora_" in key}, path)
        oracle = reference.with_adapter(load_oracle(twin), adapter)
        support.assert_matches(model, oracle, adapter="a")

        tensors[f"base_model.model.{HEAD}.base_layer.weight"][7].neg_()
        save_file(tensors, path)
        with pytest.raises(InputError, match=r"holds .*lm_head.base_layer.weight, which is not"):
            model.load_adapter("b", adapter)


def test_the_rest_is_rounded_to_half_a_step_of_its_group():
    torch.manual_seed(0)
    weight = torch.randn(8, 320) * torch.logspace(-3, 1, 320)
    weight[3] = 0
    for ours, group in zip(through_rest(weight).split(128, 1), weight.split(128, 1), strict=True):
        assert ((ours - group).abs() <= 0.505 / 127 * group.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("tied", [True, False])
def test_the_rest_of_a_checkpoint_is_packed(tmp_path, tied):
    folder = small_llama(tmp_path, tied, model_type="mixtral", num_local_experts=4)
    oracle = load_oracle(pack_folder(folder, Packing("gptq", group=32), {"self_attn": None}))
    for name, module in oracle.named_modules():
        if isinstance(module, torch.nn.Linear) and (name == HEAD or "self_attn" in name):
            module.weight.copy_(through_rest(module.weight))
    for stages in (1, 2):
        with load_in_process(folder, quantize_rest="int8", stages=stages) as model:
            support.assert_matches(model, oracle)
            label = model._runtime.plan.storage.label
            assert label == "GPTQ 4-bit in groups of 32, the rest in int8"


def test_an_adapter_records_the_rest_and_auto_follows_it(tmp_path, logged):
    folder, output = small_llama(tmp_path / "model", True), tmp_path / "out"
    rows, form = reference.random_rows(4), Quantization("int4", 32, packs_rest=True)
    with load_in_process(folder, quantize="int4", group_size=32, quantize_rest="int8") as model:
        model.finetune(rows, output, steps=2, batch_size=2, save_steps=1)
    assert json.loads((output / "raysharded.json").read_text())["quantize_rest"] == "int8"
    assert read_state(next(output.rglob("state.json")).parent).quantization == form
    for rest, expected in ((None, form), ("none", Quantization("int4", 32))):
        launcher = Launcher(LoadOptions(model=folder, adapter=output, quantize_rest=rest))
        launcher.open_local_weights()
        assert launcher.checkpoint.storage.quantization == expected
    for rest in (None, "int8"):  # Either way, `auto` chooses the method.
        logged.clear()
        with load_in_process(folder, quantize_rest=rest) as model:
            model.load_adapter("later", output)
            assert "most accurate with --quantize int4 --quantize-rest int8." in logged.text
            with pytest.raises(InputError, match=form.flags):
                model.finetune(rows, output, steps=3, resume=True)


def test_routers_and_small_gates_stay_dense():
    shape = CONFIGS / "shapes/qwen3.5-35b-a3b"
    options = LoadOptions(model=shape, quantize="none", quantize_rest="int8")
    storage = Checkpoint(options).storage
    dense = {name.rpartition(".")[2] for name, x in storage.formats.items() if not x.encoding}
    assert dense == {"gate", "shared_expert_gate", "in_proj_a", "in_proj_b"}
    assert storage.label == "int8 throughout"
