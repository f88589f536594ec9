"""What every family with a file of its own must do. A family's tests subclass `Conformance`."""

import copy
import json
import re

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from raysharded.config import LoadOptions, TrainOptions
from raysharded.launch import Launcher
from raysharded.models.transformers.tiny import randomize
from raysharded.planning.planner import make_plan
from raysharded.planning.training import plan_training
from raysharded.planning.training_memory import Needs
from raysharded.stage import train_commands
from raysharded.stage.device import describe_cpu
from raysharded.stage.model_runner import ModelRunner
from raysharded.training.lora import choose_targets
from tests import flaky, support
from tests.offload import cache_counts, offload_experts, results_of
from tests.planning.test_memory import traced
from tests.steps import propose_with, run_step, step_of
from tests.support import greedy, load_in_process, oracle_logits
from tests.training import reference
from tests.training.test_passes import check_captured

MODERN = support.CHECKPOINTS.with_name("modern-checkpoints")
PROMPTS = [support.random_prompt(length, length, 150) for length in (40, 21, 3)]
TOLERANCE = 1e-3
_EXPERTS_B = re.compile(r"\.experts\.(base_layer\.)?lora_B")


def save_random(folder, settings):
    """Returns transformers' model."""
    config = AutoConfig.for_model(**json.loads(json.dumps(settings)))
    auto = AutoModelForImageTextToText if "text_config" in settings else AutoModelForCausalLM
    model = auto.from_config(config, dtype=torch.float32, attn_implementation="eager")
    randomize(model.eval())
    model.requires_grad_(False).save_pretrained(folder)
    return model


def logprobs_of(oracle, prompt, tokens):
    return oracle_logits(oracle, prompt + tokens)[len(prompt) - 1 : -1].log_softmax(-1)


def logprob_errors(model, oracle, adapter=None, count=8, prompts=PROMPTS):
    """Of greedy tokens in a batch. A token that transformers would not choose is an error too."""
    outputs = model.generate(prompts, greedy(count, logprobs=0), adapter=adapter)
    errors = []
    for prompt, output in zip(prompts, outputs, strict=True):
        table = logprobs_of(oracle, prompt, output.token_ids)
        ours = torch.tensor([entry.logprob for entry in output.logprobs])
        theirs = table[range(count), output.token_ids]
        errors.append(torch.maximum((ours - theirs).abs(), table.amax(-1) - theirs))
    return torch.cat(errors)


def assert_matches(model, oracle, adapter=None):
    expected = oracle_logits(oracle, PROMPTS[0])
    assert (model.logits(PROMPTS[0], adapter=adapter) - expected).abs().max() < TOLERANCE
    assert logprob_errors(model, oracle, adapter).max() < TOLERANCE


def assert_matches_published(name):
    if not (MODERN / name).is_dir():
        pytest.skip(f"{MODERN} is absent")
    expected = load_file(MODERN / name / "expected.safetensors")
    prompt = expected["input_ids"][0].tolist()
    with load_in_process(MODERN / name, stages=2, step_tokens=32, max_context=128) as model:
        assert (model.logits(prompt) - expected["logits"][0]).abs().max() < TOLERANCE
        assert model.generate([prompt], greedy(16))[0].token_ids == expected["greedy"].tolist()
    if support.DEVICE.type == "cuda":
        with load_in_process(MODERN / name, dtype="float16", max_context=128) as fast:
            errors = (fast.logits(prompt) - expected["logits"][0]).abs().amax(-1)
            assert errors.median() < 0.05  # A near tie in a router may go either way.
    return model._runtime.checkpoint


def peft_adapter(base, folder, **settings):
    """Returns a copy of transformers' model with a random adapter."""
    model = get_peft_model(copy.deepcopy(base), LoraConfig(r=4, lora_alpha=12, **settings))
    for name, parameter in model.requires_grad_(False).named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.05)
    model.save_pretrained(folder)
    return model.eval()


def quantize_like(oracle, spec):
    """Round the matrices that `--quantize int4 --group-size 32` packs."""
    transform = support.through_quantizing("int4", 32)
    for linear in (each for each in spec.linears() if each.quantizable):
        names = [linear.stacked_name] if linear.num_experts else linear.names
        for name in names:
            weight = oracle.get_parameter(name if linear.num_experts else f"{name}.weight")
            for matrix in (weight.mT if linear.transposed else weight).unsqueeze(0).flatten(0, -3):
                matrix.copy_(transform(matrix))
    return oracle


def assert_trains_as_peft(folder, base, scratch):
    """Twenty steps on every linear and every expert, with packed examples, over one stage and over
    three. Then each side serves what the other trained."""
    rows, run = reference.random_rows(4), {"steps": 20, "batch_size": 2, "lr": 3e-3}
    everything = {"target_modules": ["all"], "lora_r": 4, "lora_alpha": 8}
    with load_in_process(folder) as model:
        model.finetune(rows, scratch / "start", steps=1, batch_size=1, lr=0, **everything)
        model.finetune(rows, scratch / "one", **everything, **run)
        stacks = sum(bool(each.num_experts) for each in model._runtime.checkpoint.spec.linears())
    peft = reference.with_adapter(copy.deepcopy(base), scratch / "start", trainable=True)
    losses, norms = reference.train(peft.eval(), rows, **run)
    assert losses[-1] + losses[-2] < losses[0] + losses[1] - 0.5
    peft.requires_grad_(False).save_pretrained(scratch / "peft")
    trained = reference.read_adapter(scratch / "peft")
    assert sum(bool(x.any()) for k, x in trained.items() if _EXPERTS_B.search(k)) == stacks

    with load_in_process(folder, stages=3, adapter={"peft": scratch / "peft"}) as model:
        model.finetune(rows, scratch / "three", name="new", **everything, **run)
        loaded = reference.with_adapter(copy.deepcopy(base), scratch / "three")
        for name, oracle in (("peft", peft), ("new", loaded)):
            expected = oracle_logits(oracle, PROMPTS[0])
            assert (model.logits(PROMPTS[0], adapter=name) - expected).abs().max() < TOLERANCE
        assert logprob_errors(model, loaded, "new", count=3).max() < TOLERANCE
    for output in ("one", "three"):
        log = [entry for entry in reference.read_log(scratch / output) if "loss" in entry]
        assert [entry["loss"] for entry in log] == pytest.approx(losses, abs=TOLERANCE)
        # Later, rounding has built up, and Qwen4's gate is a square root, which is steep near 0.
        assert [entry["loss"] for entry in log[:8]] == pytest.approx(losses[:8], abs=1e-4)
        assert [entry["grad_norm"] for entry in log[:8]] == pytest.approx(norms[:8], 1e-3)


class Conformance:
    settings: dict
    """A config with a vocabulary and a context of at least 300. Windows and budgets are shorter
    than 30 tokens, and it can be cut into 3 stages."""

    @pytest.fixture(scope="class")
    @classmethod
    def saved(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("model")
        return folder, save_random(folder, cls.settings)

    @pytest.mark.parametrize(("stages", "step_tokens"), [(1, 256), (3, 13)])
    def test_it_matches_transformers_also_from_the_prefix_cache(self, saved, stages, step_tokens):
        with load_in_process(saved[0], stages=stages, step_tokens=step_tokens) as model:
            assert not model._runtime.checkpoint.runs_on_transformers
            assert logprob_errors(model, saved[1], count=3).max() < TOLERANCE
            assert_matches(model, saved[1])
            assert model._runtime.engine.scheduler.cached_tokens >= 16

    def test_offloaded_experts_give_the_same_logits(self, saved, monkeypatch):
        with load_in_process(saved[0]) as model:
            if not any(linear.num_experts for linear in model._runtime.checkpoint.spec.linears()):
                pytest.skip("it has no experts")
            resident = results_of(model)
        offload_experts(monkeypatch)
        with load_in_process(saved[0]) as model:
            assert results_of(model) == resident
            assert cache_counts(model).misses

    def test_preemption(self, saved):
        with load_in_process(saved[0], stages=2, max_context=64) as model:
            engine = model._runtime.engine
            plan, pools = engine.active.plan, engine.active.plan.limits.pools
            smaller = pools._replace(full=min(pools.full, 6), window=min(pools.window, 6))
            engine.adopt(engine.active.executor, support.with_pools(plan, smaller))
            prompts = [support.random_prompt(14, seed, 150) for seed in range(3)]
            assert logprob_errors(model, saved[1], count=22, prompts=prompts).max() < TOLERANCE
            assert engine.scheduler.preemptions

    def test_accepted_and_rejected_drafts(self, saved, monkeypatch):
        with load_in_process(saved[0], stages=2, speculate=4) as model:
            outputs = model.generate(PROMPTS, greedy(12))
            known = {p[0]: p + o.token_ids for p, o in zip(PROMPTS, outputs, strict=True)}

            def propose(tokens, room):
                """None, some or all of them are right."""
                right = known[tokens[0]][len(tokens) :][: len(tokens) % 5]
                return [*right, 7, 7, 7][: min(room, 3)]

            propose_with(monkeypatch, propose)
            assert logprob_errors(model, saved[1], count=12).max() < TOLERANCE
            engine = model._runtime.engine
            assert 5 < engine.accepted_draft_tokens < engine.draft_tokens - 5

    def test_a_lost_stage(self, saved, monkeypatch):
        flaky.hurry(monkeypatch)
        with flaky.load_flaky(saved[0], step_timeout=60, step_tokens=16) as model:
            workers, engine = flaky.parts(model)
            workers.hazard = flaky.nth(9, "step")
            assert logprob_errors(model, saved[1]).max() < TOLERANCE
            assert engine.losses == 1

    def test_packed_weights_and_an_int8_cache(self, saved):
        options = {"quantize": "int4", "group_size": 32, "kv_dtype": "int8"}
        with load_in_process(saved[0], **options) as model:
            oracle = quantize_like(copy.deepcopy(saved[1]), model._runtime.checkpoint.spec)
            assert logprob_errors(model, oracle).median() < 0.03

    def test_training_gives_pefts_losses_and_peft_loads_the_result(self, saved, tmp_path):
        assert_trains_as_peft(*saved, tmp_path)

    def test_a_stage_stays_within_its_plan(self, saved):
        options = LoadOptions(model=saved[0], max_batch=4, step_tokens=100, quantize="none")
        launcher, cpus, cpu = Launcher(options), [describe_cpu(1)], torch.device("cpu")
        launcher.preflight()
        spec, storage = launcher.checkpoint.spec, launcher.checkpoint.storage
        [planned] = make_plan(spec, storage, options, cpus).stages
        stage = ModelRunner(planned.config, cpu)
        _, held, _ = traced(lambda: list(stage.load(launcher.checkpoint.files)))
        assert (
            abs(buffers := held - planned.weight_bytes - planned.table_bytes - planned.kv_bytes)
            < 2**14
        )
        steps = [step_of(s) for s in ([(0, 100)], [(100, 1), (0, 99)])]
        peak = traced(lambda: [run_step(stage, s).tokens for s in steps])[2]
        assert buffers + peak <= planned.workspace_bytes

        targets, tokens = choose_targets(spec, TrainOptions()), np.arange(200, dtype=np.int32)
        needs = Needs(targets, False, 200, 200)
        [planned] = plan_training(spec, storage, options, cpus, needs).stages
        stage = ModelRunner(planned.config, cpu)
        list(stage.load(launcher.checkpoint.files))
        forward = train_commands.Forward(
            0, train_commands.MicroBatch(tokens, tokens, [200], None), 1
        )
        commands = [
            train_commands.Begin(targets, 0.0, room=planned.pass_room),
            train_commands.Work(forward, 1e9),
        ]
        peak = traced(lambda: [stage.train(command, None)[0] for command in commands])[2]
        assert 0.1 * planned.training_bytes < peak <= planned.training_bytes

    @pytest.mark.gpu
    @pytest.mark.parametrize(("method", "dtype"), [("int4", "bfloat16"), ("none", "float16")])
    def test_the_fast_path_errs_at_most_twice_as_much_as_transformers(self, saved, method, dtype):
        options = {"quantize": method, "group_size": 32, "dtype": dtype, "max_batch": 8}
        prompts = [support.random_prompt(150, 0, 150), *PROMPTS]
        with load_in_process(saved[0], stages=2, speculate=3, **options) as model:
            assert all(stage._graphs for stage in model._runtime.executor.stages)
            spec, exact = model._runtime.checkpoint.spec, copy.deepcopy(saved[1])
            outputs = model.generate(prompts, greedy(40, logprobs=0))
        exact = quantize_like(exact, spec) if method == "int4" else exact
        rounded = type(exact).from_pretrained(
            saved[0], dtype=getattr(torch, dtype), attn_implementation="eager"
        )
        rounded.load_state_dict(exact.state_dict())
        rounded.requires_grad_(False).to(support.DEVICE)
        ours, theirs = [], []
        for prompt, output in zip(prompts, outputs, strict=True):
            tokens = output.token_ids
            truth, other = (
                logprobs_of(m, prompt, tokens)[range(40), tokens] for m in (exact, rounded)
            )
            ours.append(torch.tensor([entry.logprob for entry in output.logprobs]) - truth)
            theirs.append(other - truth)
        # Medians, since a near tie in a router may go either way.
        ratio = torch.cat(ours).abs().median() / torch.cat(theirs).abs().median()
        print(f"error over transformers' error: {ratio:.2f}")
        assert ratio <= 2

    @pytest.mark.gpu
    def test_the_fast_path_trains_as_float32_does(self, saved, tmp_path):
        rows, logs = reference.random_rows(6, longest=150), []
        run = {"steps": 8, "batch_size": 3, "lr": 1e-3, "target_modules": ["all"]}
        for dtype in ("float32", "float16"):
            options = {"dtype": dtype, "max_batch": 1, "kv_memory": "64MiB", "step_tokens": 16}
            with load_in_process(saved[0], **options) as model:
                model.finetune(rows, tmp_path / dtype, **run)
            logs.append(
                [entry for entry in reference.read_log(tmp_path / dtype) if "loss" in entry]
            )
        for name in ("loss", "grad_norm"):
            exact, fast = (torch.tensor([entry[name] for entry in log]) for log in logs)
            print(name, errors := (fast / exact - 1).abs())
            # A median, since a near tie in a router may go either way.
            assert errors.median() < (3e-3 if name == "loss" else 0.05)

    @pytest.mark.gpu
    def test_captured_passes_follow_eager_ones(self, saved, tmp_path, monkeypatch):
        options = {"dtype": "float16", "max_batch": 1, "kv_memory": "64MiB", "step_tokens": 16}
        with load_in_process(saved[0], **options) as model:
            if not model._runtime.checkpoint.spec.model.captures_training:
                pytest.skip("it trains eagerly")
            check_captured(model, tmp_path, monkeypatch, target_modules=["all"], lr=3e-4)
