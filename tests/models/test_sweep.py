"""A dozen of the sweep's types, and what happens to a type that it has not passed."""

import json

import pytest

from raysharded.models.transformers import attention, verified
from tests import support
from tests.models.sweep import compare
from tests.models.tiny_models import save_tiny

PAGED = ["phi3", "gemma2", "gemma4", "cohere2", "gpt2", "opt", "mistral3", "gpt_oss"]
PER_REQUEST = {"qwen3_5": False, "nemotron_h": False, "qwen4_exp": False, "mamba": True}
"""With whether their state has a fixed size, so that prefixes resume from snapshots."""


@pytest.mark.parametrize("model_type", [*PAGED, *PER_REQUEST])
def test_it_matches_transformers(model_type):
    path, detail, prefix_hit, stages = compare(model_type)
    assert path == ("paged" if model_type in PAGED else "per-request"), detail
    assert (stages, prefix_hit) == (3, PER_REQUEST.get(model_type, True))
    assert model_type in verified.TYPES


def test_an_untested_type_is_checked_on_a_tiny_copy(tmp_path, monkeypatch, logged):
    save_tiny("granite", tmp_path)
    monkeypatch.setattr(verified, "TYPES", frozenset())
    with logged.at_level("INFO", "raysharded"), support.load_in_process(tmp_path):
        assert "Checking a tiny granite model" in logged.text
        assert logged.text.count("Stage 0:") == 1

    # As if a later transformers scaled its scores in a way that we do not see.
    (tmp_path / "model.safetensors").unlink()
    options = attention.ScoreOptions
    monkeypatch.setattr(
        attention, "ScoreOptions", lambda scale, *others: options(2 * scale, *others)
    )
    assert "'granite'): a tiny copy of it failed" in support.refusal(tmp_path)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "bert"}, "is an encoder"),
        ({"model_type": "bart"}, "half of an encoder-decoder"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"model_type": "gpt2", "architectures": ["GPT2ForTokenClassification"]}, "not a causal"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "a.B"}}, "own code is never run"),
        ({"model_type": "openai-gpt", "n_layer": 2}, "state outside transformers' Cache"),
    ],
    ids=lambda each: each["model_type"] if isinstance(each, dict) else "",
)
def test_what_cannot_run_is_refused_by_name_from_its_config(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    message = support.refusal(tmp_path)
    assert repr(config["model_type"]) in message and cause in message


def test_a_config_cannot_name_code_to_run(tmp_path):
    reference = save_tiny("mistral3", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "trap.py").write_text("raise SystemExit('The checkpoint ran its code.')")
    for part in (config, config["text_config"], config["vision_config"]):
        part["auto_map"] = dict.fromkeys(("AutoModel", "AutoModelForImageTextToText"), "trap.Model")
        part["attn_implementation"] = part["_attn_implementation"] = "someone/kernel"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with support.load_in_process(tmp_path) as model:
        prompt = support.random_prompt(9, vocabulary=100)
        assert (model.logits(prompt) - support.oracle_logits(reference, prompt)).abs().max() < 1e-3
