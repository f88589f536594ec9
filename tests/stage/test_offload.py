"""Stages whose experts are in host memory give exactly the resident model's results."""

import json

import psutil
import pytest
import torch

from raysharded.checkpoint.formats import DENSE
from raysharded.checkpoint.storage import Storage
from raysharded.config import RANDOM_FORMATS
from raysharded.kernels.interface import GpuTraits
from raysharded.stage import offload
from raysharded.stage.pinned import host_memory
from raysharded.stage.step_queue import StepQueue
from tests import support
from tests.checkpoint.packers import Packing, pack_folder
from tests.models.conformance import MODERN, peft_adapter, save_random
from tests.offload import cache_counts, offload_experts, results_of
from tests.support import DEVICE, greedy, load_in_process, random_prompt

LAYERS, EXPERTS = 4, 8
SETTINGS = {
    "model_type": "qwen3_moe",
    "vocab_size": 320,
    "hidden_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
}
WIDE = {"hidden_size": 256, "moe_intermediate_size": 256}
ON_GPU = DEVICE.type == "cuda"
FAST = {"dtype": "bfloat16", "max_batch": 4, "max_adapters": 0} if ON_GPU else {}
"""A GPU's results are compared bit for bit with its fast kernels, and a CPU's in float32."""
LENGTH = 700 if ON_GPU else 40


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    model = save_random(folder, SETTINGS)
    support.save_tokenizer(folder)
    return folder, model


def config_only(folder, **changes):
    (folder / "config.json").write_text(json.dumps(SETTINGS | changes))
    return folder


def assert_same(monkeypatch, folder, sizes=(1,), length=LENGTH, use=None, **options):
    """Returns the counts of the last cache."""
    with load_in_process(folder, **FAST | options) as model:
        resident = results_of(model, length, use)
    for size in sizes:
        with monkeypatch.context() as patch:
            offload_experts(patch, size)
            with load_in_process(folder, **FAST | options) as model:
                assert results_of(model, length, use) == resident
                counts = cache_counts(model)
    return counts


@pytest.mark.parametrize("stages", [1, 2])
def test_caches_from_one_layers_experts_to_all(saved, monkeypatch, stages):
    assert_same(monkeypatch, saved[0], (1, 1.4, 2, 2.6, LAYERS), stages=stages)


@pytest.mark.parametrize("name", ["nf4", "int4", "int8", *RANDOM_FORMATS])
def test_every_format(tmp_path, monkeypatch, name):
    """Q4_K_M and Q5_K_M have records of two sizes."""
    if not ON_GPU and name not in ("int4", "fp8", "nvfp4", "mxfp4", "Q4_K_M", "IQ2_S"):
        pytest.skip("the others have no further kind of table")
    folder, sizes = config_only(tmp_path, **WIDE), (1, 2.5) if ON_GPU else (1,)
    assert assert_same(monkeypatch, folder, sizes, quantize=name, random_weights=True).misses


@pytest.mark.parametrize(
    "name",
    [
        *("deepseekv3-fp8-block", "gemma4moe-nvfp4-modelopt", "glm4moe-awq", "gptoss-mxfp4"),
        *("qwen35moe-gguf-mixed", "qwen35moe-gptq"),
    ],
)
def test_published_layouts(monkeypatch, name):
    if not (MODERN / name).is_dir():
        pytest.skip(f"{MODERN} is absent")
    assert assert_same(monkeypatch, MODERN / name, length=40, max_context=128).misses


def test_experts_of_different_formats_in_one_layer(saved, monkeypatch):
    def quantized(spec, quantization, plain=Storage.quantized):
        storage = plain(spec, quantization)
        for linear in (each for each in spec.linears() if each.num_experts):
            for name in linear.names:
                packed = storage.formats.pop(name)
                for index in range(EXPERTS):
                    storage.formats[name.format(index)] = packed if index % 3 else DENSE
        return storage

    monkeypatch.setattr(Storage, "quantized", quantized)
    assert assert_same(monkeypatch, saved[0], quantize="int4", group_size=32).misses


@pytest.mark.parametrize("order", ["own", "shared"])
def test_act_orders_go_by_the_expert_and_not_by_its_slot(tmp_path, monkeypatch, order):
    save_random(tmp_path, SETTINGS | {"moe_intermediate_size": 64, "num_hidden_layers": 2})
    pack_folder(tmp_path, Packing("gptq", group=32, order=order))
    assert assert_same(monkeypatch, tmp_path).misses


def test_transformers_layers(saved, monkeypatch):
    assert assert_same(monkeypatch, saved[0], model_impl="transformers").misses


@pytest.mark.gpu
def test_the_pytorch_kernels_on_a_gpu(saved, monkeypatch):
    assert assert_same(monkeypatch, saved[0], kernels="torch").misses


def test_the_triton_kernels_stream_a_long_prompt(tmp_path, monkeypatch):
    pytest.importorskip("triton", minversion="3.6" if ON_GPU else "3.8")
    if not ON_GPU:  # In the interpreter.
        from raysharded.kernels.cuda import TritonKernels

        kernels = TritonKernels(DEVICE, GpuTraits(8, 99 * 1024), slab_bytes=2**27)
        monkeypatch.setattr("raysharded.stage.model_runner._kernels", lambda *_: kernels)
        monkeypatch.setattr("raysharded.layers.expert_cache.STREAMED_PAIRS", 1)
    folder = config_only(tmp_path, num_experts=4, num_hidden_layers=3)
    options = {"random_weights": True, "quantize": "int4", "group_size": 32, "dtype": "float16"}
    prompt, logits = random_prompt(LENGTH if ON_GPU else 17), []
    for _ in range(2):
        with load_in_process(folder, cuda_graphs=ON_GPU, **options) as model:
            logits.append(model.logits(prompt))
            if len(logits) == 2:
                assert cache_counts(model)[:2] == (0, 0) and cache_counts(model)[2] >= 3 * 4 - 8
        offload_experts(monkeypatch, 2)
    assert logits[0].equal(logits[1])


@pytest.mark.parametrize("on_experts", [False, True])
def test_adapters(saved, tmp_path, monkeypatch, on_experts):
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"] if on_experts else None
    peft_adapter(saved[1], tmp_path, target_modules=["q_proj"], target_parameters=parameters)
    assert assert_same(monkeypatch, saved[0], use="a", adapter={"a": tmp_path}).misses


def test_a_long_step_runs_in_slices_that_fetch_no_expert_twice(saved, tmp_path, monkeypatch):
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    oracle = peft_adapter(saved[1], tmp_path, target_modules=[], target_parameters=parameters)
    monkeypatch.setattr("raysharded.layers.moe.LOOPED_TOKENS", 16)
    offload_experts(monkeypatch)
    with load_in_process(saved[0], adapter={"a": tmp_path}) as model:
        logits = model.logits(prompt := random_prompt(40), adapter="a")
        hits, misses, _ = cache_counts(model)
    assert (logits - support.oracle_logits(oracle, prompt)).abs().max() < 1e-3
    assert misses <= LAYERS * EXPERTS < hits


def test_training_gives_the_same_losses(saved, tmp_path, monkeypatch):
    rows = [{"text": f"the {word} " * 4} for word in ("cat", "dog", "owl", "elk")]
    losses = []
    for run in ("resident", "offloaded"):
        with load_in_process(saved[0], stages=2, **FAST | {"max_adapters": 1}) as model:
            model.finetune(rows, tmp_path / run, steps=3, batch_size=2, lr=1e-2)
        lines = (tmp_path / run / "log.jsonl").read_text().splitlines()
        losses.append([entry["loss"] for entry in map(json.loads, lines) if "loss" in entry])
        offload_experts(monkeypatch)
    assert len(losses[0]) == 3 and losses[1] == pytest.approx(losses[0], abs=2e-3 * ON_GPU)


def test_a_cache_shrinks_and_grows_again(saved, monkeypatch):
    offload_experts(monkeypatch, 3)
    with load_in_process(saved[0], prefix_cache=False, **FAST) as model:
        [stage], first = model._runtime.executor.stages, results_of(model, LENGTH)
        cache = stage.offloaded.cache
        old = cache.slots.untyped_storage()
        stage.resize_pool(stage.config.limits.pools, EXPERTS)
        assert (len(cache.slots), old.nbytes()) == (EXPERTS, 0)
        assert results_of(model, LENGTH) == first
        stage.reset()
        assert len(cache.slots) == 3 * EXPERTS and results_of(model, LENGTH) == first


def test_a_cache_that_failed_to_grow_gets_its_old_size_back(saved, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    offload_experts(monkeypatch, 3)
    with load_in_process(saved[0], prefix_cache=False, **FAST) as model:
        [stage], first = model._runtime.executor.stages, results_of(model, LENGTH)
        stage.resize_pool(pools := stage.config.limits.pools, EXPERTS)
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
            patch.setattr(torch.Tensor, "new_empty", out_of_memory)
            stage.resize_pool(pools, stage.config.offload.slots)
        stage.resize_pool(pools, EXPERTS)
        assert stage.offloaded.cache.slots.untyped_storage().nbytes()
        assert results_of(model, LENGTH) == first


def test_earlier_layers_may_stay_resident_and_steps_report_the_fetched_bytes(saved, monkeypatch):
    offload_experts(monkeypatch, first_layer=2)
    reports, collect = [], StepQueue._collect

    def record(queue):
        reports.append((answer := collect(queue))[1].stats[-1].experts)
        return answer

    monkeypatch.setattr(StepQueue, "_collect", record)
    with load_in_process(saved[0], speculate=0) as model:
        [output] = model.generate([random_prompt(1)], greedy(10))
        records = model._runtime.executor.stages[0].offloaded.cache.records
    assert output.token_ids == support.oracle_greedy(saved[1], random_prompt(1), 10)
    assert [each.shape for each in records] == [(EXPERTS, 3 * 64 * 32 * 4)] * 2
    hits, misses, fetched = map(sum, zip(*filter(None, reports), strict=True))
    assert hits + misses == 10 * 2 * 2 and hits and fetched == misses * 3 * 64 * 32 * 4


def test_memory_that_cannot_be_pinned_is_refused_before_any_weight_is_read(tmp_path, monkeypatch):
    pinned = []

    def pin_two(size, device):
        if len(pinned) == 2:
            raise OSError("CUDA answered CUDA_ERROR_OUT_OF_MEMORY")
        pinned.append(size)
        return host_memory(size, device)

    offload_experts(monkeypatch)
    monkeypatch.setattr(offload, "host_memory", pin_two)
    monkeypatch.setattr("raysharded.stage.model_runner.weight_loader", None)
    folder = config_only(tmp_path, **WIDE, vocab_size=1024)
    message = support.refusal(folder, random_weights=True)
    assert "needs 25" in message and "can get 12" in message and "no more can be pinned" in message
    assert "13.00 MiB short" in message and "--cpu-memory 12MiB" in message


@pytest.mark.parametrize(("slots", "more"), [(1, " and up to 11.00 MiB more GPU memory"), (3, "")])
def test_a_stage_that_is_short_asks_only_for_what_its_cache_cannot_give(
    tmp_path, monkeypatch, slots, more
):
    """Four layers' experts of 6 MiB, and an embedding of 1 MiB."""
    offload_experts(monkeypatch, slots)
    monkeypatch.setattr(offload, "available_host_memory", lambda: 20 * 2**20)
    message = support.refusal(config_only(tmp_path, **WIDE, vocab_size=1024), random_weights=True)
    assert message.endswith(f"5.00 MiB short. Free that much, or give --cpu-memory 20MiB{more}.")


def test_memory_that_others_took_after_the_plan_is_not_taken(saved, monkeypatch):
    offload_experts(monkeypatch)
    monkeypatch.setattr(offload, "host_memory", None)
    monkeypatch.setattr(offload, "available_host_memory", lambda: 1000)
    assert "no more is available" in support.refusal(saved[0])


@pytest.mark.gpu
def test_pinned_memory_has_its_exact_size_and_is_given_back():
    process, size = psutil.Process(), 2**29 + 2**24
    host_memory(4096, DEVICE).fill_(1)
    before, on_device = process.memory_info().rss, torch.cuda.memory_allocated()
    view = host_memory(size, DEVICE)[-4096:]
    assert view.fill_(3).is_cuda and view.cpu().eq(3).all()
    assert process.memory_info().rss - before == pytest.approx(size, rel=0.05)
    assert torch.cuda.memory_allocated() == on_device
    del view
    assert process.memory_info().rss - before < 0.05 * size
