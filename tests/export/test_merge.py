"""Merged models, as transformers loads them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from raysharded.checkpoint import loader
from raysharded.checkpoint.adapter import Adapter
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from raysharded.export import shards
from raysharded.export.text import adapted_prompts
from tests import support
from tests.checkpoint.gguf_converter import convert, convert_multimodal
from tests.checkpoint.gguf_models import FAMILIES, write
from tests.checkpoint.test_gguf_families import COVERED
from tests.checkpoint.test_gguf_projectors import MODELS, processor_of
from tests.export.adapters import adapt, exported, load_merged, write_adapter, write_notes
from tests.models.conformance import MODERN, PROMPTS, TOLERANCE, save_random
from tests.models.mtp import save_with_mtp
from tests.models.tiny_models import save_tiny
from tests.support import load_in_process, oracle_logits

PROMPT = PROMPTS[0]
LONGER = {"max_position_embeddings": 512}
PUBLISHED = [
    *(support.CHECKPOINTS / f"llama-gptq-{x}" for x in ("actorder-sharded", "legacy-pt")),
    *(support.CHECKPOINTS / x for x in ("falcon7b-bnb-int8", "llama3-bnb-nf4-dq", "mixtral-gptq")),
    *(MODERN / x for x in ("deepseekv3-fp8-block", "gemma4moe-nvfp4-modelopt", "glm4moe-awq")),
    *(MODERN / x for x in ("gptoss-mxfp4", "qwen35-ct-w4a16", "qwen35moe-gguf-mixed")),
]


@pytest.fixture
def in_pieces(monkeypatch):
    """Several chunks for each matrix, and several shards."""
    monkeypatch.setattr(loader, "_CHUNK_WEIGHTS", 3000)
    monkeypatch.setattr(shards, "SHARD_BYTES", 200_000)


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    support.save_adapter(tiny, folder, target_modules="all-linear")
    return folder


def assert_close(model, expected):
    assert (oracle_logits(model, PROMPT) - expected).abs().max() < TOLERANCE


def served_logits(model, adapter, **options):
    with load_in_process(model, adapter={"lora": adapter}, max_context=64, **options) as ours:
        return ours.logits(PROMPT, adapter="lora")


def tensors_of(folder):
    return {k: x for path in folder.glob("model*.safetensors") for k, x in load_file(path).items()}


@pytest.mark.parametrize("family", [*COVERED, "gpt2", "gpt_neox", "llama4_text", "gemma3"])
def test_each_family_gives_pefts_logits(family, tmp_path, in_pieces):
    source = tmp_path / "model"
    if family in FAMILIES:
        adapted = adapt(save_random(source, FAMILIES[family]), tmp_path / "lora")
    else:
        only = (
            {"target_modules": ["c_attn", "c_fc"]}
            if family == "gpt2"
            else {"target_parameters": None}
        )
        adapted = adapt(save_tiny(family, source), tmp_path / "lora", ["router"], **only)
    output = exported(source, tmp_path / "lora", tmp_path / "out")
    assert_close(load_merged(output), oracle_logits(adapted, PROMPT))
    assert (output / "model.safetensors.index.json").is_file()
    assert tensors_of(output).keys() == tensors_of(source).keys()
    Checkpoint(LoadOptions(model=output)).open_weights()


@pytest.mark.parametrize("folder", PUBLISHED, ids=lambda x: x.name)
def test_each_format_gives_the_served_logits(folder, tmp_path):
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent")
    source = next(folder.glob("*.gguf"), folder)
    adapter = write_adapter(source, tmp_path / "lora", lambda name: 2 * (".1." in name))
    output = exported(source, adapter, tmp_path / "out")
    assert_close(load_merged(output), served_logits(source, adapter))
    assert "quantization_config" not in (output / "config.json").read_text()
    if ours := Checkpoint(LoadOptions(model=source)).tokenizer:
        text = " Two  words,\n12 345 and caf\u00e9."
        assert AutoTokenizer.from_pretrained(output).encode(text) == ours.encode(text)


@pytest.mark.parametrize(
    ("notes", "flags", "served"),
    [
        ({"quantize": "nf4"}, {}, {"quantize": "nf4"}),
        ({"quantize": "int4", "group_size": 32}, {}, {"quantize": "int4", "group_size": 32}),
        ({"quantize": "nf4"}, {"quantize": "none"}, {}),
        ({"quantize": "none", "quantize_rest": "int8"}, {}, {"quantize_rest": "int8"}),
    ],
)
def test_weights_are_rounded_as_for_training(tiny, lora, tmp_path, notes, flags, served):
    write_notes(adapter := shutil.copytree(lora, tmp_path / "lora"), **notes)
    expected = served_logits(tiny, lora, **served)
    assert_close(load_merged(exported(tiny, adapter, tmp_path / "out", **flags)), expected)


def test_sixteen_bits_by_default(tiny, lora, tmp_path):
    output, exact = exported(tiny, lora, tmp_path / "a", dtype=None), tmp_path / "b"
    wide = tensors_of(exported(tiny, lora, exact))
    for name, values in tensors_of(output).items():
        assert values.equal(wide[name].bfloat16() if values.dim() > 1 else wide[name])
    assert load_merged(output).dtype == torch.bfloat16

    support.load_oracle(tiny).half().save_pretrained(tmp_path / "half")
    output = exported(tmp_path / "half", lora, tmp_path / "c", dtype=None)
    assert {x.dtype for x in tensors_of(output).values()} == {torch.float16}


def test_overflow_leaves_nothing(tiny, lora, tmp_path):
    support.edit_json(shutil.copytree(lora, tmp_path / "a") / "adapter_config.json", lora_alpha=1e9)
    with pytest.raises(InputError, match=r"not finite in torch\.float16"):
        exported(tiny, tmp_path / "a", tmp_path / "out", dtype="float16")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_an_adapter_on_a_tied_head_unties_it(tmp_path):
    source = support.save_llama(tmp_path / "model", tie_word_embeddings=True)
    adapted = support.save_adapter(source, tmp_path / "lora", target_modules=["lm_head", "q_proj"])
    output = exported(source, tmp_path / "lora", tmp_path / "out")
    assert_close(merged := load_merged(output), oracle_logits(adapted, PROMPT))
    assert not merged.config.tie_word_embeddings
    with load_in_process(output) as ours:
        assert_close(merged, ours.logits(PROMPT))


def test_awqs_activation_scales_are_folded_in(tmp_path):
    source = support.save_llama(tmp_path / "model", model_type="falcon", num_hidden_layers=1)
    support.save_adapter(source, tmp_path / "lora", target_modules=["dense_4h_to_h"])
    scales = {"transformer.h.0.mlp.act.scales": torch.rand(256) + 0.5}
    save_file(tensors_of(source) | scales, source / "model.safetensors")
    output = exported(source, tmp_path / "lora", tmp_path / "out")
    assert_close(load_merged(output), served_logits(source, tmp_path / "lora"))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v3"])
def test_an_mtp_layer_is_carried_over(family, tmp_path):
    whole = save_with_mtp(source := tmp_path / "model", family)
    adapt(type(whole).from_pretrained(source), tmp_path / "lora")
    before = tensors_of(source)
    own = {k: x for k, x in before.items() if k.startswith(("mtp.", "model.layers.2."))}
    after = tensors_of(output := exported(source, tmp_path / "lora", tmp_path / "out"))
    assert after.keys() == before.keys()
    assert len(own) > 10 and all(after[name].equal(values) for name, values in own.items())
    (checkpoint := Checkpoint(LoadOptions(model=output))).open_weights()
    assert checkpoint.drafter.files


def test_a_packed_tower_is_carried_over_dense(tmp_path):
    model = save_random(source := tmp_path / "model", MODELS["qwen3_5"])
    processor_of("qwen3_5").save_pretrained(source)
    tensors, name = tensors_of(source), "model.visual.merger.linear_fc1.weight"
    codes = (8 * tensors[name]).to(torch.float8_e4m3fn)
    packed = {name: codes, f"{name}_scale": torch.tensor(1 / 8)}
    save_file(tensors | packed, source / "model.safetensors")
    adapted = adapt(model, tmp_path / "lora")
    merged = load_merged(output := exported(source, tmp_path / "lora", tmp_path / "out"))
    assert_close(merged, oracle_logits(adapted, PROMPT))
    model.get_parameter(name).copy_(codes.float() / 8)
    torch.testing.assert_close(merged.model.visual.state_dict(), model.model.visual.state_dict())
    assert tensors_of(output).keys() == tensors.keys()
    assert type(processor_of("qwen3_5")).from_pretrained(output).patch_size == 16


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4 small"])
def test_a_gguf_model_with_its_projector(family, tmp_path):
    model, processor = save_random(tmp_path / "model", MODELS[family]), processor_of(family)
    (tmp_path / "gguf").mkdir()
    text, projector = convert_multimodal(model, processor)
    source = write(tmp_path / "gguf/tiny.gguf", *text)
    write(tmp_path / "gguf/mmproj.gguf", *projector)
    adapted = adapt(model, tmp_path / "lora")
    merged = load_merged(output := exported(source, tmp_path / "lora", tmp_path / "out"))
    assert_close(merged, oracle_logits(adapted, PROMPT))
    ours, theirs = (
        {k: x for k, x in m.state_dict().items() if "vis" in k} for m in (merged, model)
    )
    torch.testing.assert_close(ours, theirs)
    image = torch.randint(256, (3, 70, 90), dtype=torch.uint8)
    pixels = (x(image).pixel_values for x in (processor.from_pretrained(output), processor))
    torch.testing.assert_close(*pixels)


def test_a_gguf_models_tokenizer(tmp_path):
    model = save_random(tmp_path / "model", FAMILIES["llama"])
    metadata, tensors = convert(model)
    stated = {"tokenizer.chat_template": "{{ messages[0].content }}:", "general.sampling.temp": 0.5}
    source = write(tmp_path / "tiny.gguf", metadata | stated, tensors)
    adapt(model, tmp_path / "lora")
    output = exported(source, tmp_path / "lora", tmp_path / "out")
    chat = [{"role": "user", "content": "Hi"}]
    theirs = AutoTokenizer.from_pretrained(output).apply_chat_template(chat)["input_ids"]
    assert theirs == Checkpoint(LoadOptions(model=source)).prompts(64).read(chat)
    generation = GenerationConfig.from_pretrained(output)
    assert (generation.eos_token_id, generation.temperature) == ([2], 0.5)


@pytest.mark.parametrize(
    "notes",
    [
        {},
        {"template": "alpaca-lora"},
        {"template": "llmtune"},
        {
            "chat_templates": {"default": "{{ messages[-1].content + eos_token }}", "rag": "?"},
            "named_tokens": {"eos_token": "<unk>"},
        },
    ],
)
def test_a_chat_becomes_the_served_tokens(tiny, lora, tmp_path, notes):
    write_notes(adapter := shutil.copytree(lora, tmp_path / "lora"), **notes)
    output = exported(tiny, adapter, tmp_path / "out", hf_overrides=LONGER)
    roles = ("system", "user", "assistant", "user")
    chat = [{"role": role, "content": f"{role[0]}\n"} for role in roles]
    with load_in_process(tiny, adapter={"lora": adapter}, hf_overrides=LONGER) as served:
        [answer] = served.generate([chat], support.greedy(4), adapter="lora")
    theirs = AutoTokenizer.from_pretrained(output).apply_chat_template(
        chat, add_generation_prompt=True
    )["input_ids"]
    checkpoint = Checkpoint(LoadOptions(model=tiny, hf_overrides=LONGER))
    prompts = adapted_prompts(checkpoint, Adapter.open(str(adapter), checkpoint.spec, None))
    assert (
        theirs
        == prompts.read(chat)
        == Checkpoint(LoadOptions(model=output)).prompts(999).read(chat)
    )
    assert support.oracle_greedy(load_merged(output), theirs, 4) == answer.token_ids
    ends = GenerationConfig.from_pretrained(output).eos_token_id
    assert ends == ([0, 2] if "named_tokens" in notes else [2])


def test_no_file_names_code(tiny, lora, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "model")
    (source / "code.py").write_text("raise SystemExit")
    (source / "preprocessor_config.json").write_text("{}")
    for name in ("config.json", "tokenizer_config.json", "preprocessor_config.json"):
        support.edit_json(source / name, auto_map={"AutoConfig": "code.Config"})
    output = exported(source, lora, tmp_path / "out")
    assert not [*output.glob("*.py")]
    assert not any("auto_map" in path.read_text() for path in output.glob("*.json"))
