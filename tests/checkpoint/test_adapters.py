"""LoRA adapters against peft, which also writes them."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from raysharded import InputError, StageError
from raysharded.engine import streams
from raysharded.layers.linear import Linear
from tests import support
from tests.checkpoint.packers import Packing, pack_folder
from tests.support import (
    assert_matches,
    greedy,
    load_in_process,
    load_oracle,
    refusal,
    save_adapter,
)

WEIGHTS = "adapter_model.safetensors"
KEY = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"
VARIANTS = {
    "all linears": {"target_modules": "all-linear"},
    "patterns": {
        "target_modules": ["q_proj", "v_proj", "up_proj"],
        "use_rslora": True,
        "rank_pattern": {"layers.3.self_attn.q_proj": 9, "up_proj": 2},
        "alpha_pattern": {r"^model\.layers\.3\..*": 30},
    },
    "some layers": {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [0, 4]},
    "a regular expression": {
        "target_modules": r".*[24]\.mlp\..*proj",
        "exclude_modules": ["up_proj"],
    },
    "the head": {"target_modules": ["lm_head", "o_proj"]},
}


def updates_of(stage):
    return [m.lora for m in stage.model.modules() if isinstance(m, Linear) and m.lora]


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "mine"
    return folder, save_adapter(tiny, folder)


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "mine")


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(tiny, oracle, tmp_path, variant):
    tuned = save_adapter(tiny, tmp_path, **VARIANTS[variant])
    with load_in_process(tiny, stages=3, step_tokens=16, adapter={"a": tmp_path}) as model:
        assert_matches(model, tuned, adapter="a")
        assert_matches(model, oracle)


@pytest.mark.parametrize(
    ("family", "packing"),
    [
        ({}, Packing("gptq", group=32, order="own")),
        (
            {"model_type": "falcon", "new_decoder_architecture": True, "num_kv_heads": 2},
            Packing("int8"),
        ),
    ],
    ids=["llama", "falcon"],
)
def test_on_quantized_weights_which_stay_as_they_are(tmp_path, family, packing):
    dense = pack_folder(support.save_llama(tmp_path, **family), packing)
    tuned = save_adapter(dense, tmp_path / "lora", target_modules="all-linear")
    with load_in_process(tmp_path, stages=2) as model:
        before = model.logits([5, 6, 7])
        model.load_adapter("late", tmp_path / "lora")
        assert_matches(model, tuned, adapter="late")
        assert model.logits([5, 6, 7]).equal(before)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.gpu)])
def test_on_experts_and_their_router(tmp_path, dtype):
    """As peft wrote them while experts were linears. The oracle has the update merged in."""
    shape = {"model_type": "mixtral", "num_local_experts": 3, "initializer_range": 0.05}
    dense = pack_folder(support.save_llama(tmp_path, **shape), Packing("gptq", group=32))
    tensors, lora = load_file(dense / "model.safetensors"), {}
    for name in [name for name in tensors if any(x in name for x in ("w1", "1.w2", ".gate."))]:
        up, down = (
            torch.randn(len(tensors[name]), 2) / 20,
            torch.randn(2, tensors[name].shape[1]) / 20,
        )
        tensors[name] = tensors[name] + 3 * up @ down
        key = f"base_model.model.{name.removesuffix('.weight')}"
        lora |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
    save_file(tensors, dense / "model.safetensors", {"format": "pt"})
    LoraConfig(r=2, lora_alpha=6, target_modules=["w1", "w2", "gate"]).save_pretrained(
        tmp_path / "a"
    )
    save_file(lora, tmp_path / "a" / WEIGHTS)
    with load_in_process(
        tmp_path, stages=2, dtype=dtype, max_batch=2, adapter=tmp_path / "a"
    ) as model:
        [output] = model.generate(
            [prompt := support.random_prompt(20)], greedy(9, logprobs=0), adapter="a"
        )
    logits = support.oracle_logits(load_oracle(dense), prompt + output.token_ids)[19:-1]
    expected = logits.log_softmax(-1)[range(9), output.token_ids].tolist()
    tolerance = 1e-4 if dtype == "float32" else 2e-2
    assert [entry.logprob for entry in output.logprobs] == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.gpu)])
def test_requests_for_different_adapters_share_a_step(tiny, oracle, saved, tmp_path, dtype):
    oracles = {
        None: oracle,
        "a": saved[1],
        "b": save_adapter(tiny, tmp_path, **VARIANTS["the head"]),
    }
    with load_in_process(
        tiny, stages=2, dtype=dtype, adapter={"a": saved[0]}, max_batch=4
    ) as model:
        with ThreadPoolExecutor() as pool:  # A load while a request runs.
            running = pool.submit(model.generate, [[5]], greedy(50), adapter="a")
            model.load_adapter("b", tmp_path)
        assert len(running.result()[0].token_ids) == 50 and model.adapters == ["a", "b"]
        runtime, prompt, names = model._runtime, support.random_prompt(9), [None, "a", "b"] * 2
        starters = [runtime.starter(prompt, greedy(8, logprobs=0), name) for name in names]
        outputs = streams.gather(list(streams.stream(runtime.engine, starters)))
    for name, (_, output) in zip(names, outputs, strict=True):
        logits = support.oracle_logits(oracles[name], prompt + output.token_ids)[8:-1]
        expected = logits.log_softmax(-1)[range(8), output.token_ids].tolist()
        tolerance = 1e-3 if dtype == "float32" else 5e-2
        assert [entry.logprob for entry in output.logprobs] == pytest.approx(
            expected, abs=tolerance
        )


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ({"model_type": "mixtral", "num_local_experts": 3}, "all-linear"),
        ({"model_type": "mixtral", "num_local_experts": 3}, ["w2", "gate"]),
        ({"model_type": "qwen3_moe", "num_experts": 9, "moe_intermediate_size": 32}, "all-linear"),
    ],
    ids=range(3),
)
def test_on_fused_experts(tmp_path, family, targets):
    support.save_llama(tmp_path, **family)
    tuned = save_adapter(tmp_path, tmp_path / "a", target_modules=targets, use_rslora=True)
    assert any(".experts." in key for key in load_file(tmp_path / "a" / WEIGHTS))
    with load_in_process(tmp_path, stages=2, adapter=tmp_path / "a") as model:
        assert_matches(model, tuned, adapter="a")


def test_a_named_file(tiny, saved, adapter):
    torch.save(load_file(adapter / WEIGHTS), adapter / "pytorch_model.bin")
    torch.save({}, adapter / "adapter_model.bin")
    with load_in_process(tiny, adapter={"a": adapter / "pytorch_model.bin"}) as model:
        assert_matches(model, saved[1], adapter="a")


def test_tensors_that_the_config_does_not_target(tiny, adapter):
    support.edit_json(adapter / "adapter_config.json", target_modules=["q_proj"])
    assert "v_proj, which" in (text := refusal(tiny, adapter=adapter)) and "does not target" in text


def test_as_older_tools_saved_it(tiny, saved, adapter):
    name = "adapter_model.bin"
    tensors = load_file(adapter / WEIGHTS)
    torch.save(
        {k.replace(".weight", ".default.weight"): t for k, t in tensors.items()}, adapter / name
    )
    (adapter / WEIGHTS).unlink()
    config = (
        '{"r": 4, "lora_alpha": 12, "enable_lora": null, "merge_weights": false, "bias": "none"}'
    )
    (adapter / "adapter_config.json").write_text(config, encoding="utf-16")
    with load_in_process(tiny, adapter=adapter) as model:
        assert_matches(model, saved[1], adapter="mine")


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["norm"]},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2]]},
        {"peft_type": "IA3"},
        {"next_year_s_variant": 1},
    ],
    ids=lambda option: next(iter(option)),
)
def test_unsupported_options_are_refused_by_name(tiny, adapter, option):
    support.edit_json(path := adapter / "adapter_config.json", **option)
    assert f"{path} has {next(iter(option))} " in refusal(tiny, adapter=adapter)


def test_lora_on_the_embedding_is_refused_by_name(tiny, tmp_path):
    save_adapter(tiny, tmp_path, target_modules=["embed_tokens", "q_proj"])
    assert "embed_tokens.lora_embedding_A, which is not supported" in refusal(
        tiny, adapter=tmp_path
    )


def test_added_tokens_are_refused_with_both_sizes(tiny, tmp_path):
    size = len(support.VOCABULARY)
    wider = support.save_llama(tmp_path / "wider", vocab_size=size + 2)
    save_adapter(wider, tmp_path / "a", modules_to_save=["embed_tokens", "lm_head"])
    text = refusal(tiny, adapter=tmp_path / "a")
    assert f"vocabulary of {size + 2}" in text and f"the model has {size}" in text


def test_a_trained_head_is_not_passed_over(tiny, tmp_path):
    save_adapter(tiny, tmp_path, **VARIANTS["the head"])
    tensors = load_file(tmp_path / WEIGHTS)
    [head] = [name for name in tensors if "lm_head" in name and "lora" not in name]
    save_file(tensors | {head: tensors[head] + 1}, tmp_path / WEIGHTS)
    assert f"holds {head}" in refusal(tiny, adapter=tmp_path)


@pytest.mark.parametrize(
    "other",
    [
        {"hidden_size": 32},
        {"num_hidden_layers": 4},
        {"num_hidden_layers": 6},
        {"model_type": "falcon"},
    ],
    ids=str,
)
def test_an_adapter_for_another_model(tiny, tmp_path, other):
    save_adapter(support.save_llama(tmp_path, **other), tmp_path / "a", target_modules="all-linear")
    text = refusal(tiny, adapter=tmp_path / "a")
    assert "for another model" in text and str(tmp_path / "a" / WEIGHTS) in text


def test_damaged_adapters(tiny, adapter):
    tensors = load_file(adapter / WEIGHTS)
    for content, message in (
        (tensors | {KEY: tensors[KEY] * torch.nan}, "not finite"),
        (
            {name: t for name, t in tensors.items() if name != KEY},
            "lacks weights for model.layers.1",
        ),
        ({}, "saved empty"),
    ):
        save_file(content, adapter / WEIGHTS)
        assert message in refusal(tiny, adapter=adapter)
    (adapter / WEIGHTS).unlink()
    assert f"has no {WEIGHTS}" in refusal(tiny, adapter=adapter)
    assert "is an adapter" in refusal(adapter)


def test_later_adapters_stay_within_the_plan(tiny, saved, tmp_path):
    large = save_adapter(tiny, tmp_path, r=64, target_modules="all-linear")
    with load_in_process(tiny, stages=2, max_adapters=1) as model:
        with pytest.raises(InputError, match=r"rank 64\) needs .* --max-lora-rank"):
            model.load_adapter("large", tmp_path)
        with pytest.raises(InputError, match=r"No adapter is called 'large'. Loaded: none"):
            model.generate(["a"], adapter="large")
        model.load_adapter("a", saved[0])
        for name, message in (("a", "loaded already"), ("b", "--max-adapters"), ("", "not a name")):
            with pytest.raises(InputError, match=message):
                model.load_adapter(name, saved[0])
    with load_in_process(tiny, stages=2, max_adapters=0, adapter={"large": tmp_path}) as model:
        assert_matches(model, large, adapter="large")
        for stage, planned in zip(
            model._runtime.executor.stages, model._runtime.plan.stages, strict=True
        ):
            updates = updates_of(stage)
            assert sum(m.nbytes for u in updates for m in u.matrices(1)) == planned.adapter_bytes
            assert {u.values.nbytes for u in updates} == {planned.adapter_bytes}


def test_a_load_that_fails_on_one_stage_leaves_nothing_behind(tiny, saved, monkeypatch):
    with load_in_process(tiny, stages=2, max_adapters=1) as model:
        first, second = model._runtime.executor.stages
        with monkeypatch.context() as patch, pytest.raises(StageError, match="Stage 1"):
            patch.setattr(second, "set_adapter", lambda *_: 1 / 0)
            model.load_adapter("a", saved[0])
        assert not updates_of(first)
        model.load_adapter("a", saved[0])
        assert_matches(model, saved[1], adapter="a")
