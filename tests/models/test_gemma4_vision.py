import copy
import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, Gemma4Config
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.gemma4.modeling_gemma4 import Gemma4Model

from raysharded.layers.context import PagedContext
from raysharded.layers.weights import load_weights
from raysharded.models.gemma4_vision import Gemma4VisionTower
from raysharded.tokenization.images import Gemma4ImageFormat
from tests.models.conformance import MODERN, TOLERANCE, save_random
from tests.models.test_gemma4 import FULL, MIXTURE, SLIDING, SMALL
from tests.models.vision import VisionConformance, assert_tower_within_plan, logits
from tests.support import DEVICE, load_in_process, relative_error

VISION = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 4,
    "position_embedding_size": 96,
}
BOTH_WAYS = {"use_bidirectional_attention": "vision"}
DENSE = MIXTURE | {"enable_moe_block": False}
FORMAT = Gemma4ImageFormat(300, 301, 302, token_side=12, max_tokens=30)
LARGE_TOWER = VISION | {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 72,
    "patch_size": 16,
    "position_embedding_size": 840,
    "standardize": True,
}


def multimodal(text, vision):
    tokens = {"image_token_id": 300, "boi_token_id": 301, "eoi_token_id": 302}
    return {"model_type": "gemma4", "text_config": text, "vision_config": vision} | tokens


def oracle_inputs(images, image_format):
    processor = Gemma4ImageProcessorPil(patch_size=image_format.token_side // 3, do_resize=False)
    inputs = processor(
        [image.numpy() for image in images],
        max_soft_tokens=70,
        input_data_format="channels_last",
        return_tensors="pt",
    )
    return {name: inputs[name] for name in ("pixel_values", "image_position_ids")}


class TestMixture(VisionConformance):
    """Like the large models. The first image is longer than the window."""

    settings = multimodal(
        MIXTURE | {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]} | BOTH_WAYS,
        VISION | {"standardize": True},
    )
    processor = {"max_soft_tokens": 30}
    sizes = [(48, 84), (24, 36), (36, 36)]
    oracle_inputs = staticmethod(oracle_inputs)

    def test_causal_attention_within_an_image_would_be_wrong(self, saved, monkeypatch):
        attention = PagedContext.attend

        def causal(ctx, *arguments):
            ctx.window.last_visible = None
            return attention(ctx, *arguments)

        monkeypatch.setattr(PagedContext, "attend", causal)
        with load_in_process(saved[0], stages=2) as model:
            prompt = self.prompts(model)[0]
            errors = (logits(model, prompt) - self.expected(model, saved[1], prompt)).abs().amax(1)
        assert errors[: prompt.images[0].start].max() < TOLERANCE
        assert errors[prompt.images[0].stop :].min() > 10 * TOLERANCE


@pytest.mark.parametrize(
    "text",
    [SMALL | {"pad_token_id": 3}, SMALL | BOTH_WAYS, DENSE | BOTH_WAYS],
    ids=["per-layer-inputs", "shared-keys-both-ways", "dense"],
)
def test_the_other_variants_in_chunks_and_from_the_prefix_cache(tmp_path, text):
    case = TestMixture()
    oracle = save_random(tmp_path, multimodal(text, VISION | {"use_clipped_linears": True}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(case.processor))
    with load_in_process(tmp_path, stages=2, step_tokens=case.short_step(tmp_path)) as model:
        prompts = case.prompts(model)[:2]
        error = logits(model, prompts[1]) - case.expected(model, oracle, prompts[1])
        assert error.abs().max() < TOLERANCE
        assert case.errors(model, oracle, prompts, count=3).max() < TOLERANCE
        assert model._runtime.engine.scheduler.cached_tokens > prompts[1].images[0].stop


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_tower_of_the_published_width_stays_within_its_plan(tmp_path, dtype):
    save_random(tmp_path, multimodal(DENSE | BOTH_WAYS, LARGE_TOWER))
    assert_tower_within_plan(tmp_path, DEVICE, dtype=dtype)


class StateDict:
    def __init__(self, tensors, dtype):
        self.tensors, self.dtype = tensors, dtype

    def tensor(self, spec):
        stored = self.tensors[spec.name.removeprefix("model.")]
        assert stored.shape == spec.shape
        return stored.to(DEVICE, spec.dtype or self.dtype, copy=True)


def random_oracle(vision):
    config = Gemma4Config(text_config=copy.deepcopy(MIXTURE), vision_config=dict(vision))
    torch.manual_seed(0)
    oracle = Gemma4Model(config).eval().requires_grad_(False)
    for name, tensor in oracle.state_dict().items():
        if name.endswith(("_min", "_max")):
            tensor.uniform_(1, 2).mul_(-1 if name.endswith("_min") else 1)
        elif tensor.dim() == 1:
            tensor.uniform_(0.2, 0.8)
        else:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
    return oracle


def tower_like(oracle, dtype=torch.float32, image_format=FORMAT):
    tower = Gemma4VisionTower(oracle.config, image_format)
    stored = {name for name in oracle.state_dict() if "vision" in name}
    assert {spec.name.removeprefix("model.") for spec in tower.tensors()} == stored
    load_weights(tower, StateDict(oracle.state_dict(), dtype))
    return tower


def pixels_for(rows, columns, image_format=FORMAT):
    side = image_format.token_side
    return torch.randint(256, (rows * side, columns * side, 3), dtype=torch.uint8)


def features(oracle, pixels, image_format=FORMAT):
    inputs = oracle_inputs([pixels], image_format)
    inputs = {name: tensor.to(oracle.device) for name, tensor in inputs.items()}
    return oracle.get_image_features(**inputs).pooler_output[0].cpu()


@pytest.mark.parametrize("option", ["standardize", "use_clipped_linears"])
def test_the_tower_matches_transformers(option):
    oracle = random_oracle(VISION | {option: True})
    tower = tower_like(oracle)
    for pixels in (pixels_for(1, 1), pixels_for(2, 5), pixels_for(30, 1)):
        assert (tower(pixels.to(DEVICE)).cpu() - features(oracle, pixels)).abs().max() < 1e-4


def test_the_published_layout():
    if not (folder := MODERN / "gemma4moe-nvfp4-modelopt").is_dir():
        pytest.skip(f"{folder} is absent")
    oracle = Gemma4Model(AutoConfig.from_pretrained(folder)).float().eval().requires_grad_(False)
    stored = load_file(folder / "model.safetensors")
    stored = {k.removeprefix("model."): x for k, x in stored.items() if "vision" in k}
    assert not oracle.load_state_dict(stored, strict=False).unexpected_keys
    tower, pixels = tower_like(oracle, image_format=replace(FORMAT, max_tokens=5)), pixels_for(2, 2)
    assert {spec.name.removeprefix("model.") for spec in tower.tensors()} == set(stored)
    assert (tower(pixels.to(DEVICE)).cpu() - features(oracle, pixels)).abs().max() < 1e-4


def test_features_beyond_float16s_range_are_standardized():
    oracle, pixels = random_oracle(VISION | {"standardize": True}), pixels_for(2, 3)
    theirs = oracle.vision_tower
    theirs.encoder.layers[0].post_feedforward_layernorm.weight.mul_(60000)
    theirs.std_bias.mul_(100000)
    theirs.std_scale.div_(100000)
    ours = tower_like(oracle, torch.float16)(pixels.to(DEVICE))
    assert relative_error(ours, features(oracle, pixels)) < 5e-3


@pytest.mark.parametrize(
    "option",
    [
        {"hidden_activation": "silu"},
        {"num_key_value_heads": 1},
        {"head_dim": 18},
        {"position_embedding_size": 89},
    ],
)
def test_a_tower_that_cannot_run_names_its_option(option):
    config = Gemma4Config(text_config=copy.deepcopy(MIXTURE), vision_config=VISION | option)
    with pytest.raises(ValueError, match=next(iter(option))):
        Gemma4VisionTower(config, FORMAT)
