"""Whole stages on the GPU: accuracy of the 16-bit paths, and memory against the plan."""

import pytest
import torch

from raysharded import Sampling, StageError
from raysharded.planning.plan import Plan
from raysharded.stage import model_runner as stage_module
from raysharded.stage.sampler import Sampler
from tests import support
from tests.support import greedy, load_in_process, oracle_logits, relative_error

pytestmark = pytest.mark.gpu

SHAPE = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 1024,
    "initializer_range": 0.04,
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return support.save_llama(tmp_path_factory.mktemp("small"), **SHAPE)


def transform_for(method):
    if method == "nf4":
        pytest.importorskip("bitsandbytes")
        return support.through_bitsandbytes(method)
    if method != "none":
        return support.through_quantizing(method, 128)
    return None


@pytest.mark.parametrize("path", ["graphs", "eager", "fallback"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("method", ["none", "int4", "nf4", "int8"])
def test_error_is_at_most_twice_that_of_transformers(small, method, dtype, path, monkeypatch):
    exact = support.load_oracle(small, transform_for(method)).cuda()
    rounded = support.load_oracle(small, dtype=getattr(torch, dtype)).cuda()
    rounded.load_state_dict(exact.state_dict())
    prompts = [support.random_prompt(length, length) for length in (300, 41, 7)]
    options = {
        "cuda_graphs": path == "graphs",
        "kernels": "torch" if path == "fallback" else "auto",
    }
    sampled_from, seeds, add, sample = {}, {}, Sampler.add, Sampler.sample

    def note_seed(sampler, request):
        seeds[request.row] = request.sampling.seed
        add(sampler, request)

    def record(sampler, logits, batch):
        for own, row in zip(logits, batch.rows, strict=True):
            sampled_from.setdefault(seeds[row], []).append(own.float().cpu())
        return sample(sampler, logits, batch)

    # As if each stage had a GPU of its own.
    monkeypatch.setattr(Plan, "micro_batches", property(lambda plan: len(plan.stages)))
    with load_in_process(
        small, quantize=method, dtype=dtype, stages=2, max_batch=4, speculate=0, **options
    ) as model:
        stages = model._runtime.executor.stages
        assert all((stage._graphs is not None) == (path == "graphs") for stage in stages)
        monkeypatch.setattr(Sampler, "add", note_seed)
        monkeypatch.setattr(Sampler, "sample", record)
        prefilled = model.logits(prompts[0])
        outputs = model.generate(
            prompts * 2, [greedy(20, seed=seed, logprobs=0) for seed in range(6)]
        )

    cases = [(prompts[0], prefilled)] + [
        (prompt + output.token_ids[:-1], torch.stack(sampled_from[seed]))
        for seed, (prompt, output) in enumerate(zip(prompts * 2, outputs, strict=True))
    ]
    ratios = []
    for tokens, ours in cases:
        truth, theirs = (oracle_logits(oracle, tokens)[-len(ours) :] for oracle in (exact, rounded))
        ratios.append(relative_error(ours, truth) / relative_error(theirs, truth))
    print(f"error over transformers' error: {max(ratios):.2f}")
    assert max(ratios) <= 2


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_real_shape_stays_within_its_plan(tmp_path, kernels):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
    config = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192}
    support.llama_config(num_hidden_layers=3, **shape, **config).save_pretrained(tmp_path)
    options = {"quantize": "int4", "dtype": "float16", "random_weights": True, "kernels": kernels}
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with load_in_process(tmp_path, gpu_memory=5.5, step_tokens=2048, **options) as model:
        prompts = [[5] * (model.max_context - 2), *[[n] * 100 for n in range(70)]]
        model.generate(prompts, Sampling(max_tokens=6, top_p=0.9, presence_penalty=1, logprobs=2))
        [stage] = model._runtime.plan.stages
        held = torch.cuda.max_memory_reserved() - before
        assert held <= stage.peak_bytes - (stage.budget_bytes - stage.allocator_bytes)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**31, dtype=torch.uint8, device="cuda")


def test_a_step_past_the_budget_fails_alone(small):
    with load_in_process(small, dtype="bfloat16", gpu_memory=2, kv_memory="64MiB") as model:
        [stage] = model._runtime.executor.stages
        stage.forward = lambda _: torch.empty(2**32, device="cuda")
        with pytest.raises(StageError, match="ran out of GPU memory"):
            model.generate([[5, 6]], greedy(2))
        del stage.forward
        assert len(model.generate([[5, 6]], greedy(2))[0].token_ids) == 2


def test_short_prompts_and_cached_prefixes_run_in_the_graphs(small, monkeypatch):
    oracle, stem = support.load_oracle(small).cuda(), support.random_prompt(300)
    prompts = [stem + support.random_prompt(3, 1), stem[:290], support.random_prompt(21, 2)]
    prompts += [support.random_prompt(length, length) for length in (130, 200)]
    with load_in_process(small, dtype="float16", stages=2) as model:
        model.generate([stem], greedy(1))
        monkeypatch.setattr(stage_module, "upload", None)  # Which only the eager path needs.
        outputs = model.generate(prompts, greedy(5, logprobs=0))
    for prompt, output in zip(prompts, outputs, strict=True):
        table = oracle_logits(oracle, prompt + output.token_ids)[-6:-1].log_softmax(-1)
        expected = table[range(5), output.token_ids].tolist()
        assert [entry.logprob for entry in output.logprobs] == pytest.approx(expected, abs=2e-2)


def test_adapters_that_come_and_go_leave_no_memory_behind(small, tmp_path):
    support.save_adapter(small, tmp_path, r=16, target_modules="all-linear")
    with load_in_process(small, dtype="float16", max_adapters=1, prefix_cache=False) as model:
        base, held = model.generate([[5, 6]], greedy(8, logprobs=0)), []
        for _ in range(4):
            model.load_adapter("a", tmp_path)
            assert model.generate([[5, 6]], greedy(8, logprobs=0), adapter="a") != base
            model.unload_adapter("a")
            held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
        assert model.generate([[5, 6]], greedy(8, logprobs=0)) == base
    assert held[-1] <= held[0]


@pytest.mark.parametrize("options", [{}, {"kv_dtype": "int8", "speculate": 0}])
def test_guesses_and_an_int8_cache_stay_close_to_transformers(small, options):
    oracle, prompt = support.load_oracle(small).cuda(), [40, 41] * 50
    sampling = greedy(40, logprobs=0, logit_bias={40: 20.0, 41: 20.0})
    with load_in_process(small, dtype="float16", stages=2, **options) as model:
        [output] = model.generate([prompt], sampling)
        assert bool(model._runtime.engine.accepted_draft_tokens) == (not options)
    table = oracle_logits(oracle, prompt + output.token_ids)[-41:-1].log_softmax(-1)
    expected = table[range(40), output.token_ids].tolist()
    assert [entry.logprob for entry in output.logprobs] == pytest.approx(expected, abs=6e-2)
