"""What works on top of transformers' layers: packed weights, adapters, training, recovery."""

import copy
from collections import Counter
from functools import cache, partial

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from raysharded import Sampling
from raysharded.config import LoadOptions, TrainOptions
from raysharded.kernels.reference import TorchKernels
from raysharded.launch import Launcher
from raysharded.planning.planner import make_plan
from raysharded.planning.training import plan_training
from raysharded.planning.training_memory import Needs
from raysharded.protocol import SchedulerOutput
from raysharded.stage import train_commands
from raysharded.stage.device import describe_cpu
from raysharded.stage.model_runner import ModelRunner
from raysharded.training.lora import choose_targets
from tests import flaky, support
from tests.models.conformance import MODERN, PROMPTS, assert_matches, logprob_errors, quantize_like
from tests.models.tiny_models import save_tiny
from tests.planning.test_memory import traced
from tests.steps import run_step, step_of
from tests.support import greedy, oracle_logits
from tests.training import reference
from tests.training.reference import random_rows, read_log, with_adapter

load_in_process = partial(support.load_in_process, model_impl="transformers")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a type's folder, and a copy of its model that a test may change."""

    @cache
    def save(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        return folder, save_tiny(model_type, folder)

    return lambda model_type: (save(model_type)[0], copy.deepcopy(save(model_type)[1]))


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_oss", "qwen3_5_moe"])
def test_linears_and_experts_are_packed(saved, model_type):
    folder, oracle = saved(model_type)
    with load_in_process(folder, quantize="int4", group_size=32, stages=2) as model:
        spec = model._runtime.checkpoint.spec
        assert any(linear.num_experts for linear in spec.linears()) == (model_type != "gpt2")
        assert (model.logits(PROMPTS[0]) - oracle_logits(oracle, PROMPTS[0])).abs().max() > 0.01
        assert_matches(model, quantize_like(oracle, spec))


@pytest.mark.parametrize("name", ["phi3-bf16", "qwen35-ct-w4a16", "qwen35moe-gptq", "glm4moe-awq"])
def test_checkpoints_as_they_are_published(name):
    if not (MODERN / name).is_dir():
        pytest.skip(f"{MODERN} is absent")
    expected = load_file(MODERN / name / "expected.safetensors")
    prompt = expected["input_ids"][0].tolist()
    with load_in_process(MODERN / name, stages=2, step_tokens=32, max_context=128) as model:
        assert (model.logits(prompt) - expected["logits"][0]).abs().max() < 1e-3
        assert model.generate([prompt], greedy(16))[0].token_ids == expected["greedy"].tolist()


@pytest.mark.parametrize("model_type", ["gpt2", "gemma2", "qwen3_5", "deepseek_v3"])
def test_training_gives_pefts_losses_and_peft_loads_the_result(saved, model_type, tmp_path):
    folder, oracle = saved(model_type)
    rows, run = random_rows(6), {"steps": 3, "batch_size": 3, "lr": 3e-3}
    with load_in_process(folder, stages=2, step_tokens=16) as model:
        model.finetune(rows, tmp_path / "start", steps=1, lr=0)
        result = model.finetune(rows, tmp_path / "end", name="new", **run)
        trained = with_adapter(copy.deepcopy(oracle), tmp_path / "start", trainable=True).eval()
        losses, norms = reference.train(trained, rows, **run)
        assert result.losses == pytest.approx(losses, abs=1e-4)
        assert [e["grad_norm"] for e in read_log(tmp_path / "end")] == pytest.approx(norms, 1e-3)
        assert_matches(model, with_adapter(oracle, tmp_path / "end"), adapter="new")


def test_peft_loads_the_default_adapter_of_a_mamba_hybrid(saved, tmp_path):
    folder, oracle = saved("nemotron_h")
    with load_in_process(folder) as model:
        model.finetune(random_rows(2), tmp_path, name="new", steps=2, lr=3e-3)
        assert_matches(model, with_adapter(oracle, tmp_path), adapter="new")


def test_an_adapter_s_matrices_for_the_vision_tower_are_ignored(saved, tmp_path):
    folder, base = saved("mistral3")
    for name, modules in {"both": ["q_proj"], "tower": ".*vision.*q_proj"}.items():
        settings = LoraConfig(r=2, init_lora_weights=False, target_modules=modules)
        adapted = get_peft_model(copy.deepcopy(base), settings)
        adapted.peft_config["default"].init_lora_weights = True
        adapted.save_pretrained(tmp_path / name)
    with load_in_process(folder, adapter={"a": tmp_path / "both"}) as model:
        assert_matches(model, with_adapter(base, tmp_path / "both"), adapter="a")
    assert "changes only vision_tower" in support.refusal(folder, adapter=tmp_path / "tower")


def test_linears_kept_in_float32_take_float16_inputs(saved):
    folder, oracle = saved("deepseek_v4")
    with load_in_process(folder, dtype="float16") as model:
        errors = (model.logits(PROMPTS[1]) - oracle_logits(oracle, PROMPTS[1])).abs()
    assert errors.median() < 0.02


def test_a_batch_mixes_the_base_model_and_an_adapter_on_experts(saved, tmp_path):
    folder, base = saved("olmoe")
    settings = {"target_modules": ["k_proj", "o_proj"], "target_parameters": ["experts.down_proj"]}
    adapted = get_peft_model(
        copy.deepcopy(base), LoraConfig(r=2, init_lora_weights=False, **settings)
    )
    adapted.peft_config["default"].init_lora_weights = True
    adapted.requires_grad_(False).eval().save_pretrained(tmp_path)
    with load_in_process(folder, stages=2, adapter={"a": tmp_path}) as model:
        beside = model.stream(PROMPTS[1], greedy(100))
        next(beside)
        assert_matches(model, adapted, adapter="a")
        beside.close()
        assert_matches(model, base)


@pytest.mark.parametrize("model_type", ["gemma2", "qwen3_5"])
def test_a_lost_stage_changes_no_answer_and_leaves_no_state(saved, model_type, monkeypatch):
    flaky.hurry(monkeypatch)
    options = {"step_timeout": 60, "step_tokens": 16, "model_impl": "transformers"}
    with flaky.load_flaky(saved(model_type)[0], **options) as model:
        expected = model.generate(PROMPTS, greedy(8))
        workers, engine = flaky.parts(model)
        workers.hazard = flaky.nth(9, "step")
        assert model.generate(PROMPTS, greedy(8)) == expected
        assert engine.losses == 1
        support.wait_until(lambda: not any(len(s.requests) for s in model._runtime.executor.stages))


def test_speculation_is_right_on_the_paged_cache_and_off_with_recurrent_state(saved):
    repeating = Sampling(max_tokens=30, temperature=0, logit_bias={40: 30.0})
    for model_type, speculates in (("gemma2", True), ("qwen3_5", False)):
        folder, oracle = saved(model_type)
        with load_in_process(folder, speculate=4) as model:
            assert model.generate([PROMPTS[0]], repeating)[0].token_ids == [40] * 30
            assert (model._runtime.engine.accepted_draft_tokens > 10) == speculates
            assert_matches(model, oracle)


def test_the_log_says_what_is_off_and_why(saved, logged):
    with logged.at_level("INFO", "raysharded"), load_in_process(saved("qwen3_5")[0]):
        [line] = [line for line in logged.messages if "transformers' layers" in line]
    assert "other state than keys and values" in line
    assert "off: prefix caching, CUDA graphs, speculative decoding" in line


def test_norms_rotations_and_matmuls_are_fused(tiny, monkeypatch):
    calls = Counter()
    for name in ("add_norm", "rotate_heads", "dense_linear"):
        kernel = getattr(TorchKernels, name)
        monkeypatch.setattr(
            TorchKernels, name, lambda *args, n=name, f=kernel: calls.update([n]) or f(*args)
        )
    with load_in_process(tiny, kernels="torch") as model:
        calls.clear()
        model.logits([5, 6, 7])
    assert calls == {"add_norm": 2 * 5 + 1, "rotate_heads": 5, "dense_linear": 4 * 5 + 1}


def test_no_cut_parts_layers_that_share_keys(saved):
    folder, oracle = saved("gemma4_text")
    assert "share state, and must be on one stage" in support.refusal(folder, stages=4)
    with load_in_process(folder, stages=2) as model:
        assert_matches(model, oracle)


def test_a_family_of_ours_can_be_forced_onto_it_and_other_options_fall_to_it(
    tiny, oracle, tmp_path
):
    with load_in_process(tiny, stages=2) as model:
        assert model._runtime.checkpoint.runs_on_transformers
        support.assert_matches(model, oracle)
    folder = support.save_llama(tmp_path, model_type="falcon", alibi=True)
    with support.load_in_process(folder) as model:
        support.assert_matches(model, support.load_oracle(tmp_path))


@pytest.mark.parametrize("model_type", ["gemma2", "qwen3_5"])
def test_stages_stay_within_their_plan(saved, model_type):
    settings = {"max_batch": 4, "step_tokens": 100, "model_impl": "transformers"}
    options = LoadOptions(model=saved(model_type)[0], quantize="none", **settings)
    launcher, cpus = Launcher(options), [describe_cpu(1)] * 2
    launcher.preflight()
    checkpoint, tokens = launcher.checkpoint, np.arange(200, dtype=np.int32) % 100
    planned = make_plan(checkpoint.spec, checkpoint.storage, options, cpus).stages[1]
    stage = ModelRunner(planned.config, torch.device("cpu"))
    _, held, _ = traced(lambda: list(stage.load(checkpoint.files)))
    paged_bytes = planned.kv_bytes * (model_type == "gemma2")
    assert 0 <= held - planned.weight_bytes - planned.table_bytes - paged_bytes < 2**13

    steps = [step_of([span]) for span in ((0, 100), (100, 100), (200, 1))]
    _, kept, peak = traced(lambda: [run_step(stage, step).tokens for step in steps])
    one = planned.pool_costs.of(
        make_plan(checkpoint.spec, checkpoint.storage, options, cpus).sizer.for_one_request(201)
    )
    assert kept <= one and peak <= planned.workspace_bytes + one
    freeing = SchedulerOutput.empty()
    freeing.freed = [0]
    assert (len(stage.requests), run_step(stage, freeing) and len(stage.requests)) == (
        model_type == "qwen3_5",
        0,
    )

    targets = choose_targets(checkpoint.spec, TrainOptions())
    plan = plan_training(
        checkpoint.spec, checkpoint.storage, options, cpus[:1], Needs(targets, False, 200, 200)
    )
    stage = ModelRunner(plan.stages[0].config, torch.device("cpu"))
    list(stage.load(checkpoint.files))
    forward = train_commands.Forward(0, train_commands.MicroBatch(tokens, tokens, [200], None), 1.0)
    commands = [
        train_commands.Begin(targets, 0.0, room=plan.stages[0].pass_room),
        train_commands.Work(forward, 1e9),
    ]
    _, _, peak = traced(lambda: [stage.train(command, None)[0] for command in commands])
    assert 0.1 * plan.stages[0].training_bytes < peak <= plan.stages[0].training_bytes


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model_type",
    [
        "gpt2",
        "opt",
        "phi3",
        "gemma2",
        "gemma4",
        "mistral3",
        "gpt_oss",
        "olmoe",
        "qwen3_5_moe",
        "nemotron_h",
    ],
)
def test_the_fast_path(saved, model_type, tmp_path):
    folder, oracle = saved(model_type)
    options = {"quantize": "int4", "group_size": 32, "dtype": "float16", "max_batch": 4}
    with load_in_process(folder, stages=2, step_tokens=32, **options) as model:
        spec, stages = model._runtime.checkpoint.spec, model._runtime.executor.stages
        assert all(bool(stage._graphs) == spec.model.structure.is_paged for stage in stages)
        oracle = quantize_like(oracle, spec)
        assert logprob_errors(model, oracle, count=30).median() < 1e-2  # Routers have near ties.
        result = model.finetune(
            random_rows(8), tmp_path, name="new", steps=12, batch_size=8, lr=3e-3
        )
        assert result.losses[-1] < result.losses[0] - 0.2
        adapted = with_adapter(oracle, tmp_path)
        assert logprob_errors(model, adapted, "new", count=30).median() < 1e-2
