import json

import pytest
import torch
from transformers import Qwen2VLImageProcessorPil

from tests.models import test_qwen3_5, test_qwen4
from tests.models.conformance import TOLERANCE, save_random
from tests.models.vision import (
    VisionConformance,
    assert_tower_within_plan,
    format_of,
    generate,
    logits,
    make_prompt,
    random_pixels,
)
from tests.support import DEVICE, load_in_process

VISION = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 25,
    "out_hidden_size": 64,
}
TOKENS = {
    "image_token_id": 316,
    "video_token_id": 317,
    "vision_start_token_id": 318,
    "vision_end_token_id": 319,
}
PROCESSOR = {
    "size": {"shortest_edge": 64, "longest_edge": 256 * 64},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.5, 0.2],
}
DENSE = test_qwen3_5.TEXT | {"intermediate_size": 96}


def multimodal(model_type, text, vision=VISION):
    return {"model_type": model_type, "text_config": text, "vision_config": vision} | TOKENS


def save_with_processor(folder, settings):
    oracle = save_random(folder, settings)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return oracle


class QwenImages:
    processor = PROCESSOR
    sizes = ((32, 56), (24, 16), (8, 72))

    @staticmethod
    def oracle_inputs(images, image_format):
        processor = Qwen2VLImageProcessorPil(patch_size=4, do_resize=False, **PROCESSOR)
        arrays = [image.numpy() for image in images]
        return dict(processor(arrays, input_data_format="channels_last", return_tensors="pt"))


class TestQwen3_5(QwenImages, VisionConformance):
    settings = multimodal("qwen3_5", DENSE)


class TestQwen4(QwenImages, VisionConformance):
    settings = multimodal("qwen4_moe", test_qwen4.MIXTURE)


@pytest.mark.parametrize(
    "settings",
    [
        multimodal("qwen3_5_moe", test_qwen3_5.TEXT | test_qwen3_5.EXPERTS),
        multimodal(
            "qwen4", test_qwen4.TEXT | {"intermediate_size": 96, "indexer_compress_ratio": 2}
        ),
        multimodal("qwen4_exp", test_qwen4.MIXTURE),
    ],
    ids=lambda settings: settings["model_type"],
)
def test_the_other_types(tmp_path, settings, monkeypatch):
    monkeypatch.setattr("raysharded.models.qwen_vision._PATCHES_AT_ONCE", 20)
    oracle, checks = save_with_processor(tmp_path, settings), TestQwen3_5()
    with load_in_process(tmp_path, stages=2, step_tokens=25) as model:
        prompt = checks.prompts(model)[1]
        error = logits(model, prompt) - checks.expected(model, oracle, prompt)
        assert error.abs().max() < TOLERANCE


@pytest.mark.gpu
def test_a_tower_of_real_size_stays_within_its_plan(tmp_path):
    """Its width is real. More layers would add only weights."""
    text = DENSE | {"max_position_embeddings": 16384}
    save_random(tmp_path, multimodal("qwen3_5", text, {"depth": 2, "out_hidden_size": 64}))
    assert_tower_within_plan(tmp_path, DEVICE, dtype="bfloat16", stages=1)

    before = torch.cuda.memory_allocated()
    with load_in_process(tmp_path, dtype="bfloat16", vision=True, kv_memory="64MiB") as model:
        images = (random_pixels((2048, 2048), seed) for seed in range(3))
        generate(model, [make_prompt(format_of(model), 5, *images, 5)], 4)
        [planned] = model._runtime.plan.stages
        peak = torch.cuda.max_memory_allocated() - before
        assert peak <= planned.peak_bytes - planned.runtime_bytes
