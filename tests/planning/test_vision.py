"""When a vision tower is loaded, what it costs, and what users hear when it is not."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from raysharded import InputError
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import LoadOptions
from raysharded.launch import Launcher
from raysharded.tokenization.images import QwenImageFormat
from tests.checkpoint.mock_hub import MockHub
from tests.checkpoint.packers import Packing, pack_folder
from tests.checkpoint.test_nodes import shard
from tests.models import test_qwen_vision as qwen
from tests.models.conformance import TOLERANCE, assert_matches
from tests.models.vision import format_of, logits, make_prompt, random_pixels
from tests.support import edit_json, load_in_process, refusal

LARGE = {
    "model_type": "qwen3_5",
    "text_config": {
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "max_position_embeddings": 65536,
    },
    "vision_config": {"out_hidden_size": 4096},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, qwen.save_with_processor(folder, qwen.multimodal("qwen3_5", qwen.DENSE))


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "model")


@pytest.fixture
def plan_large(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LARGE))
    return lambda *sizes, **own: Launcher(
        LoadOptions(model=tmp_path, gpu_memory=sizes, **own)
    ).plan()


def image_logits(model):
    prompt = make_prompt(format_of(model), 3, random_pixels((16, 24), 0), 3)
    return logits(model, prompt)


def test_the_tower_is_planned_on_the_first_stage(plan_large):
    first, second = plan_large(24, 24).stages
    # transformers counts this many parameters in it.
    assert first.tower_weight_bytes == 2 * 456_010_480
    assert first.tower_workspace_bytes > 0 == second.vision_bytes
    assert first.peak_bytes <= first.budget_bytes
    assert not any(stage.vision_bytes for stage in plan_large(24, 24, vision=False).stages)


def test_the_tower_gives_way_unless_it_was_asked_for(plan_large, caplog):
    def outcome(plan):
        return plan.storage.method, min(plan.limits.context, 32768), plan.economies

    caplog.set_level(logging.INFO, "raysharded")
    kept = set()
    for size in (10, 11, 14, 20.5, 40):
        caplog.clear()
        default = plan_large(size)
        assert ("tower is left out" in caplog.text) == (default.vision is None)
        assert outcome(default) == outcome(plan_large(size, vision=False))
        kept.add(default.vision is not None)
    assert kept == {False, True}
    assert plan_large(11, vision=True).limits.context < plan_large(11).limits.context
    longer = {"hf_overrides": {"text_config": {"max_position_embeddings": 2**20}}}
    assert (plan := plan_large(24, **longer)).vision
    assert 32768 <= plan.limits.context < plan_large(24, vision=False, **longer).limits.context
    with pytest.raises(InputError, match="with its vision tower does not fit"):
        plan_large(9.5, vision=True)
    assert plan_large(9.5).vision is None


@pytest.mark.parametrize("options", [{"vision": False}, {"random_weights": True}])
def test_without_the_tower_an_image_is_refused(saved, options):
    with load_in_process(saved[0], **options) as model:
        assert "takes no images" in model._runtime.prompts.images
        prompt = make_prompt(QwenImageFormat(316, token_side=8), random_pixels((16, 24), 0), 1)
        with pytest.raises(InputError, match="tower is not loaded"):
            logits(model, prompt)


def test_an_image_that_the_plan_has_no_room_for_is_refused(saved, monkeypatch):
    monkeypatch.setattr("raysharded.models.qwen_vision.QwenVisionTower.bidirectional", True)
    with load_in_process(saved[0], step_tokens=5) as model:
        with pytest.raises(InputError, match=r"6 tokens.* --step-tokens is 5"):
            image_logits(model)
        with pytest.raises(InputError, match="257 tokens, and may have 256"):
            logits(model, make_prompt(format_of(model), random_pixels((8, 8 * 257), 0)))


@pytest.mark.parametrize(
    ("dropped", "changes", "reason"),
    [
        ("model.visual.", {}, "has no vision tower"),
        ("model.visual.blocks.1.attn", {}, "lack model.visual.blocks.1.attn"),
        (None, {"depth": 1}, "holds model.visual.blocks.1"),
        (None, {"hidden_act": "relu"}, "hidden_act 'relu' is not supported"),
        (None, {"out_hidden_size": 8}, "out_hidden_size is 8"),
    ],
)
def test_without_a_usable_tower_it_loads_for_text(saved, folder, dropped, changes, reason):
    tensors = load_file(folder / "model.safetensors")
    kept = {k: x.clone() for k, x in tensors.items() if not (dropped and k.startswith(dropped))}
    save_file(kept, folder / "model.safetensors")
    edit_json(folder / "config.json", vision_config=qwen.VISION | changes)
    with load_in_process(folder) as model:
        assert reason in model._runtime.prompts.images
        assert_matches(model, saved[1])
    assert reason in refusal(folder, vision=True)


def test_image_tokens_must_be_in_the_vocabulary(folder):
    edit_json(folder / "config.json", image_token_id=320)
    assert "token 320 for images" in refusal(folder, vision=True)


def test_a_packed_tower_is_dequantized(folder):
    dense = pack_folder(folder, Packing("gptq", group=16), {"language_model": None})
    shutil.copy(folder / "preprocessor_config.json", dense)
    with load_in_process(folder) as packed, load_in_process(dense) as twin:
        assert packed._runtime.plan.vision.formats and packed._runtime.plan.storage.method == "none"
        assert (image_logits(packed) - image_logits(twin)).abs().max() < TOLERANCE


def test_quantizing_leaves_the_tower_as_it_is(saved):
    with load_in_process(saved[0], quantize="int4", group_size=32, quantize_rest="int8") as model:
        ours = model._runtime.executor.stages[0]._encoder.tower.blocks[0].qkv.weight
        assert torch.equal(ours.cpu(), saved[1].model.visual.blocks[0].attn.qkv.weight)


def test_a_node_fetches_the_shards_of_the_tower(saved, tmp_path):
    with MockHub(tmp_path / "hub") as hub:
        files = shard(shutil.copytree(saved[0], hub.root / "them/model"))
        with hub.client(tmp_path / "coordinator"):
            checkpoint = Checkpoint(LoadOptions(model="them/model"), "none")
            checkpoint.open_weights(download=False)
        assert checkpoint.vision.tower.image_format.max_tokens == 256
        with hub.client(tmp_path / "node"):
            vision = checkpoint.vision.fetched()
    needed = {entry.file for entry in vision.files.entries.values()}
    assert {path.name for path in vision.files.source.folder.glob("*.safetensors")} == needed
    assert needed < set(files) and (tmp_path / "node") in vision.files.source.folder.parents
    tower = vision.loaded(checkpoint.spec, torch.device("cpu"), torch.float32)
    assert torch.equal(tower.merger_fc2.bias, saved[1].model.visual.merger.linear_fc2.bias)
