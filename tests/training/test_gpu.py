"""Training on the GPU: the 16-bit paths against float32, and memory against the plan."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import LoadOptions, TrainOptions
from raysharded.planning.training import plan_training
from raysharded.planning.training_memory import Needs, TrainingMemory
from raysharded.stage import train_commands as commands
from raysharded.stage.device import describe_gpu
from raysharded.stage.model_runner import ModelRunner
from raysharded.training.lora import choose_targets, first_weights
from tests import support
from tests.checkpoint.packers import Packing, pack_folder
from tests.models.families import FAMILIES
from tests.support import greedy, load_in_process, load_oracle, save_llama
from tests.training import reference
from tests.training.reference import random_rows, read_log, with_adapter

pytestmark = pytest.mark.gpu

SHAPE = {
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "initializer_range": 0.05,
    "max_position_embeddings": 512,
}
SHAPES = Path(__file__).parents[2] / "configs/shapes"
ROWS = random_rows(14, longest=300)
RUN = {"steps": 10, "batch_size": 4, "lr": 1e-3}


@pytest.mark.parametrize(
    ("family", "packing"),
    [
        ("mistral", Packing("gptq", group=32, order="own")),
        ("qwen3", Packing("awq", group=32)),
        ("mixtral", Packing("early")),
        ("falcon 7b", Packing("int8")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_16_bit_losses_follow_pefts_in_float32(tmp_path, family, packing):
    folder = save_llama(tmp_path / "model", **SHAPE | FAMILIES[family])
    dense, expected = pack_folder(folder, packing), None
    for dtype, kernels in (("bfloat16", "auto"), ("float16", "auto"), ("float16", "torch")):
        output, options = (
            tmp_path / f"{dtype}-{kernels}",
            {"max_batch": 1, "kv_memory": "16MiB", "cuda_graphs": False},
        )
        with load_in_process(folder, stages=2, dtype=dtype, kernels=kernels, **options) as model:
            if expected is None:
                model.finetune(ROWS, tmp_path / "start", steps=1, lr=0)
                oracle = with_adapter(load_oracle(dense), tmp_path / "start", trainable=True)
                expected = reference.train(oracle, ROWS, **RUN)
            losses = model.finetune(ROWS, output, **RUN).losses
        print(dtype, kernels, max(abs(a - b) for a, b in zip(losses, expected[0], strict=True)))
        assert losses == pytest.approx(expected[0], abs=3e-2 if dtype == "bfloat16" else 1e-2)
        assert [entry["grad_norm"] for entry in read_log(output)] == pytest.approx(
            expected[1], 0.05
        )


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_real_shape_trains_and_generates_within_its_budget(tmp_path, kernels):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
    config = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192}
    support.llama_config(num_hidden_layers=3, **shape, **config).save_pretrained(tmp_path)
    options = {"quantize": "int4", "dtype": "float16", "random_weights": True, "kernels": kernels}
    rows = [{"input_ids": support.random_prompt(2048, seed)} for seed in range(2)]
    torch.cuda.empty_cache()
    with load_in_process(tmp_path, gpu_memory=6.5, step_tokens=2048, **options) as model:
        runtime, prompts, done = (
            model._runtime,
            [support.random_prompt(2000)] * 2,
            threading.Event(),
        )
        [before], answers, pools = model.generate(prompts[:1], greedy(1)), [], []

        def ask():
            while not done.is_set():
                answers.extend(model.generate(prompts, greedy(8)))

        (asking := threading.Thread(target=ask)).start()
        try:
            settings = {"on_step": lambda _: pools.append(runtime.plan.limits.pools.blocks)}
            model.finetune(
                rows, tmp_path / "out", name="new", steps=4, lr=1e-3, lora_dropout=0.1, **settings
            )
            assert asking.is_alive()
        finally:
            done.set()
            asking.join()
        assert max(pools) < runtime.engine.scheduler.cache.size == runtime.plan.limits.pools.blocks
        assert {answer.token_ids[0] for answer in answers} == set(before.token_ids)
        tuned, base = (model.logits(prompts[0][:8], adapter=name) for name in ("new", None))
        assert support.relative_error(tuned, base) > 1e-2


def first_layers(folder, shape, layers, tokens):
    """A stage with those of a real model and a small vocabulary, its plan, and what it trains."""
    config = json.loads((SHAPES / shape / "config.json").read_text())
    small = {"vocab_size": 1024, "eos_token_id": 1, "ngram_vocab_size_base": 1000}
    config.get("text_config", config).update(small, num_hidden_layers=layers)
    (folder / "config.json").write_text(json.dumps(config))
    options = LoadOptions(model=folder, random_weights=True, gpu_memory=24, cuda_graphs=False)
    checkpoint = Checkpoint(options, "nf4")
    needs = Needs(choose_targets(checkpoint.spec, TrainOptions()), False, tokens, tokens)
    plan = plan_training(checkpoint.spec, checkpoint.storage, options, [describe_gpu(0)], needs)
    stage = ModelRunner(plan.stages[0].config, support.DEVICE)
    list(stage.load(None))
    return stage, plan, needs


@pytest.mark.parametrize(
    ("shape", "layers"),
    [
        ("qwen3.5-27b", 4),
        ("gemma-4-31b", 6),
        ("gpt-oss-20b", 2),
        ("deepseek-v3", 2),
        ("qwen4-moe-from-defaults", 4),
    ],
)
def test_each_kind_of_attention_trains_on_a_long_example_within_its_plan(tmp_path, shape, layers):
    stage, plan, needs = first_layers(tmp_path, shape, layers, tokens := 8192)
    memory, [planned] = TrainingMemory(plan.footprint, needs, 1, "cuda"), plan.stages
    assert memory.kept_per_row("Triton", tokens) < memory.kept_per_row("PyTorch", tokens)
    ids = np.arange(tokens, dtype=np.int32) % 1000
    work = commands.Work(commands.Forward(0, commands.MicroBatch(ids, ids, [tokens], None), 1), 1e9)
    least = memory.of_stage(0, range(layers), "Triton", tokens) + planned.workspace_bytes
    before = torch.cuda.memory_allocated()
    for kept_rows in (0, layers * tokens):
        stage.train(commands.Begin(needs.targets, 0.0, room=commands.PassRoom(1, kept_rows)), None)
        torch.cuda.reset_peak_memory_stats()
        stage.train(work, None)
        used = torch.cuda.max_memory_allocated() - before
        allowed = least + kept_rows * memory.kept_per_row("Triton", tokens)
        print(f"{shape}, {kept_rows} rows kept: {used >> 20} MiB of {allowed >> 20}")
        assert 0.2 * allowed < used <= allowed


@pytest.mark.parametrize(
    ("shape", "layers"), [("qwen3.5-27b", 4), ("gemma-4-31b", 6), ("deepseek-v3", 2)]
)
def test_each_kind_of_attention_is_captured_whatever_its_examples(tmp_path, shape, layers):
    (stage, _, needs), results = first_layers(tmp_path, shape, layers, 256), []
    weights = first_weights(stage.config.spec, needs.targets, 0)
    for room in (commands.PassRoom(), commands.PassRoom(graph_tokens=256)):
        stage.train(commands.Begin(needs.targets, 0.0, room=room), None)
        stage.train(commands.Write("weights", weights), None)
        results.append([])
        for lengths in ([250], [100, 3, 140], [70, 180], [1, 1, 247], [251]):
            ids = np.arange(sum(lengths), dtype=np.int32)
            forward = commands.Forward(0, commands.MicroBatch(ids, ids, lengths, None), 1)
            stage.train(commands.Work(forward, 1e9), None)
            results[-1].append(stage.train(commands.Measure(), None)[0])
            stage.train(commands.Discard(), None)
    assert min(results[0]) > 0 and results[1] == pytest.approx(results[0], 2e-2)
