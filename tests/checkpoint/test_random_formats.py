"""Formats without their files: as `--random-weights` makes them, and as a config declares them."""

import pytest
import torch

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.formats.ggml import ENCODINGS
from raysharded.checkpoint.labels import describe
from raysharded.checkpoint.random_formats import random_formats
from raysharded.config import RANDOM_FORMATS, LoadOptions
from raysharded.layers.router import Router
from raysharded.planning.footprint import Footprint
from tests import support
from tests.models.conformance import MODERN
from tests.planning.plans import CONFIGS, spec_of
from tests.planning.test_memory import check_stages
from tests.support import load_in_process

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}


def config_only(folder, **settings):
    support.llama_config(**WIDE | settings).save_pretrained(folder)
    return folder


def opened(model, **options):
    checkpoint = Checkpoint(LoadOptions(model=model, **options))
    checkpoint.open_weights()
    return checkpoint


def test_every_gguf_type_has_a_name():
    assert set(ENCODINGS) <= {name.upper() for name in RANDOM_FORMATS}


@pytest.mark.parametrize("name", RANDOM_FORMATS)
def test_a_mixture_is_finite_in_float16_and_spreads_its_tokens(tmp_path, monkeypatch, name):
    config_only(tmp_path, model_type="mixtral", num_local_experts=4, num_hidden_layers=3)
    chosen, route = [], Router.forward

    def forward(router, x, ctx):
        chosen.append(route(router, x, ctx))
        return chosen[-1]

    monkeypatch.setattr(Router, "forward", forward)
    monkeypatch.setattr("raysharded.layers.moe.Experts.grouped_kernels", lambda *_: None)
    options = {"quantize": name.lower(), "random_weights": True, "dtype": "float16"}
    with load_in_process(tmp_path, **options) as model:
        logits = model.logits(support.random_prompt(48))
    assert 0.5 < logits.std() < 2
    assert chosen[-1][0].flatten().bincount(minlength=4).min() >= 8


def test_every_split_holds_the_same_tied_model(tmp_path):
    config_only(tmp_path, tie_word_embeddings=True)
    logits = []
    for stages in (1, 2):
        with load_in_process(tmp_path, quantize="Q4_K", random_weights=True, stages=stages) as x:
            logits.append(x.logits(support.random_prompt(9)))
    assert support.relative_error(*logits) < 1e-5


@pytest.mark.parametrize("name", RANDOM_FORMATS)
def test_the_plan_has_the_bytes_that_are_loaded(tmp_path, name):
    config_only(tmp_path, tie_word_embeddings=True, max_position_embeddings=16384)
    check_stages(tmp_path, stages=1, steps=name == "Q5_K_M", quantize=name, random_weights=True)


def test_widths_that_are_no_multiple_of_256_take_blocks_of_32():
    formats = random_formats(spec := spec_of("smollm2-135m"), "Q4_K_M")
    kinds = [formats[f"model.layers.{i}.mlp.{x}_proj"].kind for i in (0, 3) for x in ("up", "down")]
    assert kinds == ["Q5_0", "Q6_K", "Q5_0", "Q4_K"]
    assert formats["lm_head"].kind == formats["model.embed_tokens"].kind == "Q8_0"
    assert describe(spec, formats) == "GGUF Q5_0, Q8_0, Q4_K and Q6_K"


@pytest.mark.parametrize(
    ("options", "label"),
    [
        ({"quantize": "q4_k_m", "wbits": 4}, "GGUF Q4_K and Q6_K"),
        ({"quantize": "Q8_0", "quantize_rest": "int8"}, "GGUF Q8_0"),
        ({"quantize": "FP8"}, "FP8 in blocks of 128"),
        ({"quantize": "fp8-row"}, "FP8"),
        ({"quantize": "nvfp4", "quantize_rest": "int8"}, "NVFP4, the rest in int8"),
    ],
)
def test_a_stated_format_replaces_the_declared_one(options, label):
    shape = CONFIGS / "shapes/mistral-7b-awq"
    assert opened(shape, random_weights=True, **options).storage.label == label


@pytest.mark.skipif(not MODERN.is_dir(), reason=f"{MODERN} is absent")
class TestAgainstPublishedLayouts:
    def test_a_mix_has_the_types_that_llama_quantize_chose(self):
        folder = MODERN / "llama3-gguf-q4km"
        found = opened(folder).storage.formats
        assert opened(folder, random_weights=True).storage.formats == found
        assert opened(folder, random_weights=True, quantize="Q4_K_M").storage.formats == found
        assert "Q4_0" in opened(folder, random_weights=True, quantize="Q4_0").storage.label

    @pytest.mark.parametrize(
        "name",
        [
            *("deepseekv3-fp8-block", "gemma4moe-nvfp4-modelopt", "glm4moe-awq"),
            *("gptoss-mxfp4", "qwen35-ct-w4a16", "qwen35moe-gptq"),
        ],
    )
    def test_the_config_alone_gives_the_size_and_the_label(self, name):
        both = [opened(MODERN / name, random_weights=random) for random in (False, True)]
        found, declared = (
            Footprint(each.spec, each.storage, torch.float16).weights(range(each.spec.num_layers))
            for each in both
        )
        assert declared == found
        assert both[0].storage.label == both[1].storage.label
