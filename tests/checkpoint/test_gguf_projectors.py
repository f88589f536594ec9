"""Images with a GGUF model and its projector file, against transformers."""

import pickle
import random
import shutil
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from PIL import Image as pil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from raysharded.chat.images import from_pil, place_images
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.gguf import header
from raysharded.checkpoint.gguf.files import GgufFiles
from raysharded.checkpoint.gguf.towers import TOWERS
from raysharded.checkpoint.locate import locate
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from raysharded.launch import Launcher
from tests import support
from tests.checkpoint.gguf_converter import convert_multimodal
from tests.checkpoint.gguf_models import FAMILIES, IMAGE_TOKENS, write
from tests.checkpoint.mock_hub import MockHub, cached_weights
from tests.checkpoint.test_gguf_converter import SOURCE, as_published, run_converter
from tests.checkpoint.tiny_gguf import write_llama
from tests.models.conformance import TOLERANCE, save_random
from tests.models.vision import Prompt, logits, random_pixels

NAME = "them/tiny-GGUF"
WIDTHS = {"hidden_size": 32, "intermediate_size": 64}
CONVERT = """
projectors = [(f"mmproj-{x}", ["--mmproj", "--outtype", x]) for x in ("f32", "f16", "q8_0")]
for name, more in [("tiny-f32", flags), *projectors]:
    sys.argv = ["", f"{root}/model", "--outfile", f"{root}/{name}.gguf", *more]
    convert_hf_to_gguf.main()
"""


def qwen(family):
    vision = WIDTHS | {"depth": 2, "num_heads": 2, "num_position_embeddings": 25}
    return {
        "model_type": family,
        "text_config": FAMILIES[family],
        "vision_config": vision | {"out_hidden_size": 64},
        "image_token_id": IMAGE_TOKENS["<|image_pad|>"],
    }


def gemma(family, attention, **vision):
    vision |= WIDTHS | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    return {
        "model_type": "gemma4",
        "text_config": FAMILIES[family] | {"use_bidirectional_attention": attention},
        "vision_config": vision | {"head_dim": 8, "patch_size": 2, "position_embedding_size": 840},
        "image_token_id": IMAGE_TOKENS["<|image|>"],
    }


MODELS = {
    **{family: qwen(family) for family in ("qwen3_5", "qwen3_5_moe", "qwen4_exp")},
    "gemma4 small": gemma("gemma4 small", None, use_clipped_linears=True),
    "gemma4 mixture": gemma("gemma4 mixture", "vision", standardize=True),
}


def processor_of(family):
    if family.startswith("gemma"):
        return Gemma4ImageProcessorPil(patch_size=2)
    return Qwen2VLImageProcessorPil(
        patch_size=16, size={"shortest_edge": 2**16, "longest_edge": 2**24}
    )


def save(folder, family):
    oracle = save_random(folder, MODELS[family])
    for name, bound in oracle.named_buffers():
        if name.endswith(("put_min", "put_max")):
            bound.uniform_(1, 2).mul_(-1 if name.endswith("min") else 1)
    oracle.save_pretrained(folder)
    processor_of(family).save_pretrained(folder)
    return oracle


def write_pair(root, family, oracle):
    model, (metadata, tensors) = convert_multimodal(oracle, processor_of(family))
    write(root / "tiny-f32.gguf", *model)
    tensors["a.blk.0.ln1.weight"] = tensors["mm.a.input_projection.weight"] = np.ones(4, "f")
    matrices = [name for name, x in tensors.items() if x.ndim == 2 and x.shape[1] % 32 == 0]
    for kind in (Type.F32, Type.F16, Type.Q8_0):
        path = root / f"mmproj-{kind.name.lower()}.gguf"
        write(path, metadata, tensors, dict.fromkeys(matrices, kind))


def check(root, family, oracle):
    """From an image file on, each side by itself."""
    image = pil.fromarray(random_pixels((90, 200), 0))
    tokens = [*range(5, 25), oracle.config.image_token_id, *range(30, 40)]
    with support.load_in_process(root / "tiny-f32.gguf", stages=2, vision=True) as model:
        reader = model._runtime.checkpoint.prompts(512)
        prompt = Prompt(*place_images(reader, tokens, [from_pil(image)]))
        ours = logits(model, prompt)
    inputs = processor_of(family)([image], return_tensors="pt")
    inputs.pop("num_soft_tokens_per_image", None)
    ids = torch.tensor([prompt.tokens])
    types = (ids == oracle.config.image_token_id).long()
    error = (ours - oracle(input_ids=ids, mm_token_type_ids=types, **inputs).logits[0]).abs().max()
    assert error < TOLERANCE
    if family.startswith("gemma"):
        assert [prompt.tokens[20], prompt.tokens[-11]] == [317, 319]

    originals = oracle.state_dict()
    for kind, tolerance in (("f16", 1e-3), ("q8_0", 1e-2)):
        files = opened(root / "tiny-f32.gguf", mmproj=f"mmproj-{kind}.gguf").vision.files
        errors = [support.relative_error(files.read(x), originals[x]) for x in files.entries]
        assert tolerance / 100 < max(errors) < tolerance
    return prompt, ours


def opened(model, **options):
    return Checkpoint(LoadOptions(model=model, **options))


def chosen(model, **options):
    [file] = opened(model, vision=True, **options).vision.files.sizes
    return file


@pytest.mark.parametrize("family", ["qwen3_5", "qwen4_exp", "gemma4 small", "gemma4 mixture"])
def test_logits_with_an_image(tmp_path, family):
    oracle = save(tmp_path / "model", family)
    write_pair(tmp_path, family, oracle)
    check(tmp_path, family, oracle)


@pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP_SOURCE is not set")
@pytest.mark.parametrize("family", MODELS)
def test_as_llama_cpp_converts_it(tmp_path, family):
    oracle = save(tmp_path / "model", family)
    run_converter(CONVERT, as_published(tmp_path / "model", MODELS[family]), tmp_path)
    prompt, exact = check(tmp_path, family, oracle)
    for kind, tolerance in (("f16", 0.01), ("q8_0", 0.1)):
        options = {"mmproj": tmp_path / f"mmproj-{kind}.gguf"}
        with support.load_in_process(tmp_path / "tiny-f32.gguf", **options) as model:
            assert (logits(model, prompt) - exact).abs().amax(-1).median() < tolerance


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """The metadata and tensors of a Qwen model, and of its projector."""
    oracle = save(tmp_path_factory.mktemp("model"), "qwen3_5")
    return convert_multimodal(oracle, processor_of("qwen3_5"))


@pytest.fixture
def put(parts, tmp_path):
    def put(name, metadata=(), tensors=(), kind=Type.F32):
        """A projector if it is named like one. None removes a tensor."""
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        stated, stored = parts["mmproj" in path.name]
        stored = {key: x for key, x in (stored | dict(tensors)).items() if x is not None}
        types = {key: kind for key, x in stored.items() if x.ndim == 2}
        return write(path, stated | dict(metadata), stored, types)

    return put


def test_the_most_exact_projector_beside_the_model_is_taken(put, tmp_path):
    model = put("tiny-Q8_0.gguf")
    put("elsewhere/mmproj-F32.gguf")
    assert "no mmproj*.gguf lies beside" in opened(model).prompts(64).images
    put("mmproj-Q8_0.gguf", kind=Type.Q8_0)
    put("mmproj-F16.gguf", kind=Type.F16)
    put("mmproj-F32.gguf", {"clip.vision.projection_dim": 128})
    assert chosen(model) == chosen(tmp_path) == "mmproj-F16.gguf"
    assert chosen(put("UD-Q4_K_XL/tiny-UD-Q4_K_XL.gguf")) == "mmproj-F16.gguf"
    assert opened(put("other/tiny.gguf")).vision is None
    assert opened(write_llama(tmp_path / "llama.gguf")).vision is None


def test_among_several_models_a_projector_must_be_named_after_its_own(put, logged):
    first, second = (put(f"{name}-Q4_K_M.gguf", {"general.name": name}) for name in "ab")
    put("mmproj-F32.gguf", {"general.name": "b"})
    assert chosen(second) == "mmproj-F32.gguf"
    assert "may be another model's projector" in opened(first).prompts(64).images
    assert "name it in --mmproj" in logged.text
    assert chosen(first, mmproj="mmproj-F32.gguf") == "mmproj-F32.gguf"
    put("A.mmproj-Q8_0.gguf", kind=Type.Q8_0)
    assert [chosen(first), chosen(second)] == ["A.mmproj-Q8_0.gguf", "mmproj-F32.gguf"]


def test_mmproj_names_a_file_anywhere(put, tmp_path, tiny):
    model, blob = put("tiny.gguf"), tmp_path / "blobs" / "sha256-0"
    put("blobs/mmproj.gguf").rename(blob)
    files = opened(model, mmproj=blob).vision.fetched().files
    assert files.path("model.visual.pos_embed.weight") == blob
    for named, projector, problem in (
        (model, "absent.gguf", "There is no file absent.gguf"),
        (model, model, "is not a projector for images"),
        (write_llama(tmp_path / "llama.gguf"), blob, "does not take images"),
        (tiny, blob, "is for a GGUF model"),
    ):
        with pytest.raises(InputError, match=problem):
            opened(named, mmproj=projector)


@pytest.mark.parametrize(
    ("metadata", "tensors", "problem"),
    [
        ({"clip.projector_type": "gemma3"}, {}, "does not fit .*tiny.gguf: its type is 'gemma3'"),
        ({"clip.vision.projection_dim": 128}, {}, "for a model of width 128, not 64"),
        ({}, {"v.deepstack.0.norm.weight": np.ones(4, "f")}, "DeepStack layers of Qwen3-VL"),
        ({}, {"v.class_embd": np.ones(4, "f")}, "holds 'v.class_embd'"),
        ({}, {"v.patch_embd.weight.1": None}, "lacks v.patch_embd.weight.1"),
        ({}, {"v.blk.1.ln2.bias": None}, "lack model.visual.blocks.1.norm2.bias"),
        ({"clip.vision.patch_size": 14}, {}, r"metadata implies \[32, 3, 14, 14\]"),
        ({"clip.vision.block_count": 1}, {}, "blocks.1.* no place"),
    ],
)
def test_a_projector_that_does_not_fit(put, metadata, tensors, problem):
    model = put("tiny.gguf")
    put("mmproj.gguf", metadata, tensors)
    with pytest.raises(InputError, match=problem) as caught:
        opened(model, vision=True)
    assert opened(model).prompts(64).images == str(caught.value)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4 small"])
def test_any_header_is_read_or_refused(tmp_path, family):
    write_pair(tmp_path, family, save(tmp_path / "model", family))
    model = GgufFiles.open(locate(str(tmp_path / "tiny-f32.gguf")))
    config, sound = model.config(), header.read_header(tmp_path / "mmproj-f32.gguf")
    kind, rng, read = TOWERS[model.header.metadata["general.architecture"]], random.Random(0), 0
    for _ in range(400):
        metadata, tensors = dict(sound.metadata), dict(sound.tensors)
        if rng.random() < 0.3:
            metadata[rng.choice(list(metadata))] = rng.choice([0, -1, 2**40, 0.5, "x", [], [1]])
        else:
            name = rng.choice(list(tensors))
            shape = rng.choice([(1,), (32,), (1, 32), (2, 2, 2, 32)])
            tensors[name] = tensors[name]._replace(shape=shape, type=rng.choice(["F32", "Q8_0"]))
        with suppress(InputError):
            tower = kind(replace(sound, metadata=metadata, tensors=tensors), model.header, config)
            read += bool(tower.config() and tower.entries())
    assert 0 < read < 400


def test_on_the_hub(put, tmp_path, monkeypatch):
    monkeypatch.setattr(header, "_FIRST_READ", 1024)
    put(f"hub/{NAME}/Q8_0/tiny-Q8_0.gguf")
    for kind in (Type.F32, Type.F16, Type.Q8_0):
        put(f"hub/{NAME}/mmproj-{kind.name}.gguf", kind=kind)
    with MockHub(tmp_path / "hub") as hub, hub.client(tmp_path / "cache"):
        opened(NAME, vision=False).open_weights()
        assert not any("mmproj" in request.file for request in hub.weight_requests())
        [stage] = Launcher(LoadOptions(model=NAME, gpu_memory=[2])).plan().stages
        assert stage.tower_weight_bytes
        assert hub.downloads() == ["Q8_0/tiny-Q8_0.gguf"]

        with hub.client(tmp_path / "node"):
            vision = pickle.loads(pickle.dumps(stage.config.vision)).fetched()
            vision.loaded(stage.config.spec, torch.device("cpu"), torch.float32)
        assert cached_weights(tmp_path / "node") == {"mmproj-F16.gguf"}

        opened(NAME, mmproj="mmproj-Q8_0.gguf").open_weights()
        with hub.client(tmp_path / "cache", offline=True):
            assert chosen(NAME) == "mmproj-Q8_0.gguf"
            shutil.rmtree(next((tmp_path / "cache").glob("*/trees")))  # As llama.cpp leaves it.
            assert chosen(NAME) == "mmproj-Q8_0.gguf"
