"""MTP layers against transformers' MtpModel."""

import copy
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.loader import FileWeights
from raysharded.config import LoadOptions
from raysharded.kernels.interface import AttentionMetadata
from raysharded.kernels.reference import TorchKernels
from raysharded.layers.context import PagedContext
from raysharded.stage.kv_cache import bind_kv_caches
from raysharded.stage.limits import Pools
from raysharded.stage.proposers.weights import load_drafter
from tests.checkpoint.gguf_converter import convert
from tests.checkpoint.gguf_models import write
from tests.models.conformance import MODERN, TOLERANCE
from tests.models.mtp import SETTINGS, load_oracles, mtp_pass, save_with_mtp
from tests.support import random_prompt, relative_error

CPU, PROMPT = torch.device("cpu"), torch.tensor(random_prompt(41, vocabulary=150))


def opened(path, **options):
    checkpoint = Checkpoint(LoadOptions(model=path, vision=False, **options), "none")
    checkpoint.open_weights()
    return checkpoint


def our_logits(path, last_hidden, exact_head=True):
    """Of the MTP layer, and of a second pass over its own output."""
    checkpoint = opened(path)
    spec, storage, count = checkpoint.spec, checkpoint.storage, len(last_hidden)
    target = copy.deepcopy(spec.model)
    loader = FileWeights(checkpoint.files, spec, storage, CPU, torch.float32)
    list(target.load(range(spec.num_layers), loader))
    mtp = load_drafter(checkpoint.drafter, target, CPU, torch.float32)
    if exact_head:
        mtp.lm_head = target.lm_head
    bind_kv_caches(mtp, Pools(3), CPU, torch.float32, int8=False)
    positions = torch.arange(count, dtype=torch.int32)
    bounds = torch.tensor([0, count], dtype=torch.int32)
    metadata = AttentionMetadata(
        positions, bounds, bounds[1:], bounds[:1], positions[:3], 0, count, count
    )
    ctx = PagedContext(
        TorchKernels(), PROMPT[1:].int(), positions, positions + 1, [], None, metadata, metadata
    )
    first = mtp(range(1), target.mtp_input(last_hidden, ctx), ctx)
    second = mtp(range(1), mtp.mtp_input(first, ctx), ctx)
    return mtp.logits(first, ctx), mtp.logits(second, ctx)


@torch.no_grad()
def their_logits(folder):
    """With the last layer's output."""
    (model, mtp), outputs = load_oracles(folder), []
    for layer in (model.model.layers[-1], mtp.layers[0].mtp_block):
        layer.register_forward_hook(lambda _, __, output: outputs.append(output))
    normed = model.model(PROMPT[None, :-1]).last_hidden_state
    has_streams = outputs[0].shape != normed.shape
    first = mtp_pass(mtp, outputs[0] if has_streams else normed, PROMPT[None, 1:])
    second = mtp_pass(mtp, outputs[1] if has_streams else first, PROMPT[None, 1:])
    return outputs[0][0], model.lm_head(first)[0], model.lm_head(second)[0]


@pytest.mark.parametrize("family", SETTINGS)
def test_logits_match_transformers(tmp_path, family):
    save_with_mtp(tmp_path, family)
    hidden, *expected = their_logits(tmp_path)
    for ours, theirs in zip(our_logits(tmp_path, hidden), expected, strict=True):
        assert (ours - theirs).abs().max() < TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v3"])
def test_a_gguf_file_has_the_same_layer(tmp_path, family):
    metadata, tensors = convert(save_with_mtp(tmp_path, family))
    metadata[f"{metadata['general.architecture']}.nextn_predict_layers"] = 1
    stored, is_qwen = load_file(tmp_path / "model.safetensors"), family.startswith("qwen")
    for name, qwen, deepseek in (
        ("eh_proj", "fc", "eh_proj"),
        ("enorm", "pre_fc_norm_embedding", "enorm"),
        ("hnorm", "pre_fc_norm_hidden", "hnorm"),
        ("shared_head_norm", "norm", "shared_head.norm"),
    ):
        values = stored[f"mtp.{qwen}.weight" if is_qwen else f"model.layers.2.{deepseek}.weight"]
        tensors[f"blk.2.nextn.{name}.weight"] = values.numpy() + (is_qwen and "norm" in name)
    write(tmp_path / "model.gguf", metadata, tensors)
    hidden = torch.randn(40, values.shape[0])
    ours, expected = (our_logits(path, hidden)[0] for path in (tmp_path / "model.gguf", tmp_path))
    assert (ours - expected).abs().max() < TOLERANCE
    assert 0.01 < relative_error(our_logits(tmp_path, hidden, exact_head=False)[0], expected) < 0.15


@pytest.mark.parametrize("damage", ["absent", "misshapen"])
def test_without_its_tensors_drafts_come_from_ngrams(tmp_path, logged, damage):
    save_with_mtp(tmp_path, "qwen3_5")
    tensors = load_file(tmp_path / "model.safetensors")
    if damage == "absent":
        tensors = {name: values for name, values in tensors.items() if "mtp" not in name}
    else:
        tensors["mtp.fc.weight"] = torch.zeros(3, 3)
    save_file(tensors, tmp_path / "model.safetensors")
    with logged.at_level(logging.INFO, "raysharded"):
        assert opened(tmp_path).drafter is None
    assert "drafts come from n-grams" in logged.text


@pytest.mark.skipif(not MODERN.is_dir(), reason=f"{MODERN} is absent")
def test_quantized_checkpoints_with_a_dense_layer_or_a_part_of_one():
    checkpoint = opened(MODERN / "qwen35-ct-w4a16")
    assert checkpoint.drafter.beside(checkpoint.storage).storage.label == "unquantized"
    assert opened(MODERN / "qwen35-ct-w4a16", speculate=0).drafter is None
    assert opened(MODERN / "deepseekv3-fp8-block").drafter is None
