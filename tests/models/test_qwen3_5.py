import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.models.conformance import (
    MODERN,
    Conformance,
    assert_matches,
    assert_matches_published,
    logprobs_of,
    peft_adapter,
    save_random,
)
from tests.support import greedy, load_in_process, save_tokenizer

TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
DENSE = TEXT | {"model_type": "qwen3_5_text", "intermediate_size": 96}


class TestQwen3_5(Conformance):
    settings = {
        "model_type": "qwen3_5_moe",
        "text_config": TEXT | EXPERTS,
        "vision_config": VISION | {"out_hidden_size": 64},
    }

    def test_an_adapter_for_the_text_only_class(self, saved, tmp_path):
        text_only = AutoModelForCausalLM.from_pretrained(saved[0])
        adapted = peft_adapter(
            text_only, tmp_path, target_modules=r"model\.layers\..*\.(q|out)_proj"
        )
        with load_in_process(saved[0], adapter={"a": tmp_path}) as model:
            assert_matches(model, adapted, "a")


def test_proportional_rope(tmp_path):
    rotary = TEXT["rope_parameters"] | {"rope_type": "proportional"}
    oracle = save_random(tmp_path, DENSE | {"rope_parameters": rotary})
    with load_in_process(tmp_path) as model:
        assert_matches(model, oracle)


def test_a_dense_text_model_with_yarn_biases_and_a_tied_head(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    options = {"attention_bias": True, "tie_word_embeddings": True}
    rotary = {"rope_parameters": TEXT["rope_parameters"] | yarn}
    oracle = save_random(tmp_path, DENSE | options | rotary)
    # A text-only config may lie beside the multimodal model's tensors.
    tensors = load_file(tmp_path / "model.safetensors").items()
    renamed = {f"model.language_model.{name.split('model.')[-1]}": x for name, x in tensors}
    save_file(renamed, tmp_path / "model.safetensors")
    with load_in_process(tmp_path, stages=2) as model:
        assert not model._runtime.checkpoint.runs_on_transformers
        assert_matches(model, oracle)


@pytest.mark.parametrize("name", ["qwen35-ct-w4a16", "qwen35moe-gptq"])
def test_as_published(name):
    assert not assert_matches_published(name).runs_on_transformers


# Like Qwen's, it opens each answer with a thought, and drops the thoughts of earlier answers.
THINKING = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content.split('</think>')[-1] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:<think>{% endif %}"
)
QWEN_TEMPLATE = MODERN.with_name("tool-calls") / "templates/qwen3.5.jinja"


@pytest.mark.parametrize("template", ["ours", "Qwen's"])
def test_a_chat_computes_little_more_than_its_new_messages(tmp_path, template):
    if template != "ours" and not QWEN_TEMPLATE.is_file():
        pytest.skip(f"{QWEN_TEMPLATE} is absent")
    oracle = save_random(tmp_path, DENSE | {"max_position_embeddings": 2048})
    save_tokenizer(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    if template != "ours":
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>"], True)
        tokenizer.eos_token = "<|im_end|>"
    tokenizer.chat_template = THINKING if template == "ours" else QWEN_TEMPLATE.read_text()
    tokenizer.save_pretrained(tmp_path)

    def ask(messages):
        """The prompt, and how much of it came from the cache."""
        before = scheduler.cached_tokens
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        [output] = model.generate([messages], greedy(2, logprobs=0))
        expected = logprobs_of(oracle, prompt, output.token_ids).amax(-1).tolist()
        assert [each.logprob for each in output.logprobs] == pytest.approx(expected, abs=1e-3)
        return prompt, scheduler.cached_tokens - before

    # With room for just two snapshots.
    with load_in_process(tmp_path, max_batch=1) as model:
        scheduler, earlier = model._runtime.engine.scheduler, []
        assert scheduler.limits.pools.states == 3
        messages = [system := {"role": "system", "content": "Do as you are told. " * 8}]
        for turn in range(10):
            messages.append({"role": "user", "content": "x" * (20 + 3 * turn)})
            prompt, cached = ask(messages)
            assert not turn or (prompt[: len(earlier)] != earlier and cached > len(earlier) - 32)
            earlier = prompt
            messages.append({"role": "assistant", "content": f"Hm.</think>{'y' * turn}"})
        prompt, cached = ask([system, {"role": "user", "content": "z" * 60}])
        assert cached > prompt.index(tokenizer.eos_token_id) - 16
