"""--hf-overrides."""

import shutil

import pytest

from raysharded.models.config import modernize, override, transformers_config
from tests import support

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize("impl", ["auto", "transformers"])
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_yarn_is_turned_on_without_editing_the_checkpoint(tmp_path, key, impl):
    base = {"rope_type": "default", "rope_theta": 500.0}
    folder = support.save_llama(tmp_path / "plain", num_hidden_layers=2, rope_parameters=base)
    edited = shutil.copytree(folder, tmp_path / "edited")
    support.edit_json(edited / "config.json", rope_parameters=base | YARN)
    with support.load_in_process(folder, hf_overrides={key: YARN}, model_impl=impl) as model:
        assert model.max_context == 1024
        support.assert_matches(model, support.load_oracle(edited))


def test_text_settings_reach_a_multimodal_model_s_text_config():
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}, "hidden_size": 8}
    raw = {"model_type": "mistral3", "text_config": text}
    for overrides in ({"rope_scaling": YARN}, {"text_config": {"rope_parameters": YARN}}):
        merged = modernize(override(raw, overrides))["text_config"]
        assert merged == {"rope_parameters": YARN | {"rope_theta": 5.0}, "hidden_size": 8}


BASE = {"rope_theta": 5.0}
LINEAR = {"rope_type": "linear", "factor": 2.0}
OLDER_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize("stated", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("given", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (OLDER_YARN, YARN),
        ({"factor": 3.0}, LINEAR | {"factor": 3.0}),
        ({"rope_type": "default"}, {"rope_type": "default"}),
        (None, {"rope_type": "default"}),
    ],
)
def test_a_scaling_is_replaced_in_any_spelling(stated, given, new, expected):
    raw = modernize({"model_type": "llama", stated: BASE | LINEAR})
    config = transformers_config(modernize(override(raw, {given: new})))
    assert config.rope_parameters == BASE | expected


def test_rotary_parameters_by_kind_of_layer():
    raw = {"rope_parameters": {"full_attention": BASE | LINEAR, "sliding_attention": BASE}}
    merged = override(raw, {"rope_parameters": {"full_attention": OLDER_YARN}})
    assert merged["rope_parameters"] == {"full_attention": BASE | YARN, "sliding_attention": BASE}
    for unclear in ({"rope_theta": 1.0}, {"rope_scaling": YARN}):
        with pytest.raises(ValueError, match="by kind of layer: full_attention, sliding_attention"):
            override(raw, unclear)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ('{"rope_scalling": {}}', "names 'rope_scalling', which the model's config does not have"),
        ('{"text_config": {"rope_scalling": {}}}', "it has no text_config"),
        ('{"is_causal": false}', "turns off is_causal"),
        ("{rope_theta: 1}", "hf_overrides: is not valid JSON"),
        ("[1]", "hf_overrides: input should be a valid dictionary"),
        ('{"rope_scaling": {"rope_type": "wrong"}}', "with --hf-overrides is not a usable"),
        ('{"quantization_config": {}}', "cannot change quantization_config"),
    ],
)
def test_bad_overrides_are_refused(tiny, overrides, cause):
    assert cause in support.refusal(tiny, hf_overrides=overrides)
