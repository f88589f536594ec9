"""Stages as Ray actors. All of these share this process's embedded cluster."""

import os
from contextlib import closing

import psutil
import pytest
import torch
from safetensors.torch import load_file

from raysharded import InputError, RayShardedError, Sampling, ShardedModel, StageError
from raysharded.engine.executor import share_out
from tests import support
from tests.checkpoint.packers import Packing, pack_folder
from tests.steps import step_of
from tests.support import greedy, oracle_greedy, oracle_logits, relative_error

ray = pytest.importorskip("ray")

from raysharded.cluster import embedded  # noqa: E402


def load(folder, **options):
    return ShardedModel.load(folder, **{"quantize": "none", "dtype": "float32"} | options)


@pytest.mark.parametrize(
    ("method", "stages", "transport"), [("none", 2, "object-store"), ("nf4", 3, "auto")]
)
def test_actors_match_transformers(tiny, method, stages, transport):
    oracle = support.load_oracle(
        tiny, support.through_bitsandbytes(method) if method != "none" else None
    )
    prompts = [support.random_prompt(length, length) for length in (200, 3, 40, 17)]
    options = {"stages": stages, "transport": transport, "step_tokens": 64, "speculate": 4}
    with load(tiny, quantize=method, **options) as model:
        assert model._runtime.executor.lookahead == (transport == "auto")
        assert relative_error(model.logits(prompts[0]), oracle_logits(oracle, prompts[0])) < 1e-4
        outputs = model.generate(prompts, greedy(16))
        assert [o.token_ids for o in outputs] == [oracle_greedy(oracle, p, 16) for p in prompts]
        assert [layer for s in model.stages for layer in range(*s.layers)] == list(range(5))
        processes = {psutil.Process(stage.pid) for stage in model.stages}
        assert len(processes - {psutil.Process()}) == stages
        if support.DEVICE.type == "cpu" and 1 < stages <= len(os.sched_getaffinity(0)):
            cores = [core for process in processes for core in process.cpu_affinity()]
            assert len(cores) == len(set(cores))
    assert not support.alive(processes)


def test_a_quantized_pickle_with_adapters_loaded_early_and_late(tmp_path):
    dense = pack_folder(support.save_llama(tmp_path), Packing("gptq", group=32, order="own"))
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "4bit.pt")
    early = support.save_adapter(dense, tmp_path / "early")
    late = support.save_adapter(dense, tmp_path / "late", target_modules=["lm_head", "up_proj"])
    options = {"weights": tmp_path / "4bit.pt", "adapter": tmp_path / "early", "stages": 2}
    with load(tmp_path, quantize=None, **options) as model:
        model.load_adapter("late", tmp_path / "late")
        for name, oracle in (("early", early), ("late", late), (None, support.load_oracle(dense))):
            support.assert_matches(model, oracle, adapter=name)
        assert all(use.process_peak > 2**26 for use in model._runtime.executor.memory_use())
    with pytest.raises(RayShardedError, match="closed"):
        model.load_adapter("later", tmp_path / "late")


def test_a_real_model_matches_transformers(smollm):
    oracle = support.load_oracle(smollm, support.through_bitsandbytes("nf4"))
    with load(smollm, quantize="nf4", stages=2) as model:
        # Long enough for its activations to go through the object store, not inline.
        prompt = model._runtime.prompts.read(
            "One, two, three, four. " * 12 + "The capital of France is"
        )
        assert relative_error(model.logits(prompt), oracle_logits(oracle, prompt)) < 1e-3
        [output] = model.generate([prompt], greedy(8))
    assert output.token_ids == oracle_greedy(oracle, prompt, 8)
    assert "Paris" in output.text


@pytest.mark.parametrize("blocked", [False, True])
def test_a_stage_that_raises_lives_on_even_if_its_links_are_blocked(
    tiny, oracle, blocked, monkeypatch, logged
):
    if blocked:
        monkeypatch.setattr("raysharded.cluster.ring.Ring.time_round", lambda *_: None)
    with load(tiny, stages=1) as model:
        assert ("cannot reach each other's links" in logged.text) == blocked
        nonsense = step_of([(0, 1)])
        nonsense.number, nonsense.new[0].tokens[0] = 10**9, 10**6
        stages = model.stages
        with pytest.raises(StageError, match="Stage 0 failed with IndexError"):
            model._runtime.executor.submit(nonsense).result()
        support.assert_matches(model, oracle)
        assert model.stages == stages


def test_a_failed_load_leaves_no_actor(tiny):
    with pytest.raises(InputError, match="does not fit"):
        load(tiny, gpu_memory=["1MiB", "1MiB"])
    workers = psutil.Process().children(recursive=True)
    assert not [
        worker
        for worker in support.alive(workers)
        if "StageActor" in worker.name() + "".join(worker.cmdline())
    ]


def test_an_unreachable_cluster(tiny):
    address = f"127.0.0.1:{support.free_port()}"
    result = support.run_command("generate", "--model", tiny, "--prompt", "a", "--address", address)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert f"Cannot join the Ray cluster at {address}" in result.stderr


def test_an_address_is_not_ignored_once_the_embedded_cluster_runs(tiny):
    embedded.connect(None)
    with pytest.raises(InputError, match="already runs an embedded"):
        load(tiny, address="127.0.0.1:1")


def test_cores_are_shared_out():
    assert [share_out([2, 3, 4, 5, 6], rank, 2) for rank in range(2)] == [[2, 3], [4, 5]]
    assert [share_out([0, 1], rank, 3) for rank in range(3)] == [[0], [1], [0]]


@pytest.mark.gpu
def test_a_gpu_stage_s_whole_process_stays_within_its_plan(pytestconfig):
    config = pytestconfig.rootpath / "configs/llama-3-8b.yaml"
    free_before, _ = torch.cuda.mem_get_info()
    with closing(ShardedModel.load(config=config, gpus=[0], gpu_memory=[6, 6])) as model:
        prompts = [[5] * (model.max_context - 4), *[[n] * 60 for n in range(130)]]
        model.generate(prompts, Sampling(max_tokens=4, top_p=0.9))
        # PyTorch keeps what it has allocated, so this is the peak.
        used = free_before - torch.cuda.mem_get_info()[0]
        planned = sum(s.peak_bytes for s in model._runtime.plan.stages)
    print(f"used {used / 2**30:.2f} GiB of {planned / 2**30:.2f} planned")
    assert used <= planned


@pytest.mark.gpu
@pytest.mark.parametrize("booked", [False, True])
def test_a_killed_gpu_stage_comes_back_in_the_same_memory(tiny, monkeypatch, booked):
    monkeypatch.setattr("raysharded.cluster.worker_pool.is_embedded", lambda: not booked)
    with load(tiny, stages=2, gpu_memory=[2, 2]) as model:
        [expected], plan = model.generate([[5, 6]], greedy(200)), model._runtime.plan
        stream = model.stream([5, 6], greedy(200))
        tokens, victim = next(stream).token_ids, psutil.Process(model.stages[1].pid)
        victim.kill()
        assert tokens + [t for piece in stream for t in piece.token_ids] == expected.token_ids
        assert model._runtime.engine.losses == 1 and model._runtime.plan.limits == plan.limits


@pytest.mark.gpu
def test_gpus_are_booked_on_a_cluster_that_is_not_ours(tiny, oracle, monkeypatch):
    monkeypatch.setattr("raysharded.cluster.worker_pool.is_embedded", lambda: False)
    with load(tiny, stages=3, gpu_memory=[2, 2, 2]) as model:
        assert ray.available_resources().get("GPU", 0) < ray.cluster_resources()["GPU"]
        assert all(stage.device.startswith("cuda:") for stage in model.stages)
        assert model.generate([[5, 6]], greedy(8))[0].token_ids == oracle_greedy(oracle, [5, 6], 8)
    support.wait_until(
        lambda: ray.available_resources().get("GPU") == ray.cluster_resources()["GPU"]
    )
