"""GGUF adapters, against the difference that merging makes to a converted model, and in llama.cpp.

llama.cpp's programs are looked for on the PATH. LLAMA_CPP_SOURCE names its source.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from raysharded import Sampling
from raysharded.checkpoint.locate import locate
from raysharded.errors import InputError
from tests import support
from tests.checkpoint.gguf_converter import convert
from tests.checkpoint.gguf_models import FAMILIES, read, write
from tests.checkpoint.test_gguf_converter import as_published, run_converter
from tests.checkpoint.test_gguf_families import COVERED, merge
from tests.checkpoint.tiny_gguf import SOURCE, run_llama_cpp
from tests.export.adapters import adapt, exported, load_merged, write_adapter
from tests.models.conformance import peft_adapter, save_random
from tests.models.tiny_models import save_tiny

LATENT = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
IGNORED = (*LATENT, "per_layer_model_projection")
PARTS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    **{f"hc_{x}_down_inject": (f"hc_{x}_down", f"hc_{x}_inject") for x in ("attn", "ffn")},
}
JOINED_BY_THE_CONVERTER = {
    "qwen3_5": ("attn_qkv_gate", "ssm_beta_alpha"),
    "qwen4_exp": ("attn_qkv_gate", "ssm_beta_alpha", "hc_attn_down_inject", "hc_ffn_down_inject"),
    "gemma4 mixture": ("ffn_gate_up_exps",),
}
# What llama.cpp needs of a model, as the published ones have it.
AS_PUBLISHED = {
    "qwen2": {"head_dim": 16, "rope_parameters": None},
    **{name: {"scoring_func": "sigmoid"} for name in ("glm4_moe_lite", "minimax_m2")},
    **{name: {"full_attention_interval": 2} for name in ("qwen3_5", "qwen3_5_moe")},
}
CONVERT = """
def convert(folder, name, *more):
    sys.argv = ["", f"{root}/{folder}", "--outfile", f"{root}/{name}.gguf", *flags, *more]
    convert_hf_to_gguf.main()

convert("model", "usual")
convert("merged", "merged")
kind._SHARED_INPUT_MERGES = ()  # Earlier releases did not join these.
convert("model", "apart")
can_fuse = gguf.MODEL_TENSOR.FFN_GATE_UP_EXP in gguf.MODEL_TENSORS[kind.model_arch]
convert("model", "fused", "--fuse-qkv", *["--fuse-gate-up-exps"] * can_fuse)
"""
needs_llama_cpp = pytest.mark.skipif(
    not (shutil.which("llama-debug") and (SOURCE / "convert_hf_to_gguf.py").is_file()),
    reason="llama.cpp's programs or its source are absent",
)


def assert_adds_up(adapter, before, after, tolerance=1e-5):
    metadata, matrices = read(adapter)
    assert metadata["adapter.lora.alpha"] == 0
    assert {name.rpartition(".")[0] for name in matrices} <= before.keys()
    for name, values in before.items():
        if f"{name}.lora_a" in matrices:
            values = values + np.reshape(
                matrices[f"{name}.lora_b"] @ matrices[f"{name}.lora_a"], values.shape
            )
        np.testing.assert_allclose(values, after[name], atol=tolerance, err_msg=name)


def join(tensors, names):
    for name in names:
        merge(tensors, name, *PARTS[name], axis=-2)


def converted_pair(model, adapted):
    return convert(model)[1], convert(adapted.merge_and_unload())[1]


@pytest.mark.parametrize("family", COVERED)
def test_it_adds_what_peft_merges(family, tmp_path):
    model = save_random(tmp_path / "model", FAMILIES[family])
    before, after = converted_pair(model, adapt(model, tmp_path / "lora", IGNORED))
    for tensors in (before, after):
        join(tensors, JOINED_BY_THE_CONVERTER.get(family, ()))
    adapter = exported(tmp_path / "model", tmp_path / "lora", tmp_path / "out", "gguf")
    assert_adds_up(adapter, before, after)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-3)])
def test_it_follows_the_tensors_of_a_gguf_model(dtype, tolerance, tmp_path):
    model = save_random(tmp_path / "model", FAMILIES["qwen3_5_moe"])
    before, after = converted_pair(model, adapt(model, tmp_path / "lora", ["k_proj", "in_proj_b"]))
    for tensors in (before, after):
        join(tensors, ("attn_qkv_gate", "attn_qkv", "ssm_beta_alpha", "ffn_gate_up_exps"))
    source = write(tmp_path / "tiny.gguf", convert(model)[0], before)
    adapter = exported(source, tmp_path / "lora", tmp_path / "out", "gguf", dtype=dtype)
    assert_adds_up(adapter, before, after, tolerance)
    assert read(adapter)[1]["blk.0.ffn_gate_up_exps.weight.lora_a"].shape == (4, 4, 64)


def test_single_experts_a_router_and_the_head(tmp_path):
    model = save_random(source := tmp_path / "model", FAMILIES["mixtral"])
    ranks = {"1.w1": 2, "3.w1": 5, "0.w2": 1, "block_sparse_moe.gate": 2, "lm_head": 3}
    lora = write_adapter(
        source, tmp_path / "lora", lambda name: ranks.get(".".join(name.split(".")[-2:]), 0)
    )
    merged = load_merged(exported(source, lora, tmp_path / "merged"))
    adapter = exported(source, lora, tmp_path / "out", "gguf")
    assert_adds_up(adapter, convert(model)[1], convert(merged)[1])
    changed = ("blk.1.ffn_gate_exps", "blk.0.ffn_down_exps", "blk.0.ffn_gate_inp", "output")
    assert all(read(adapter)[1][f"{name}.weight.lora_b"].any() for name in changed)


@pytest.mark.parametrize(
    ("family", "target", "message"),
    [
        ("deepseek_v3", "kv_b_proj", "kv_b_proj, to which llama.cpp applies no adapter"),
        ("deepseek_v3", "q_a_proj", "q_a_proj, to which"),
        ("deepseek_v3", "lm_head", "lm_head, to which"),
        ("gemma4 small", "per_layer_model_projection", "projection, to which"),
        ("llama", "lm_head", "tied to the embedding"),
        ("gpt2", "c_attn", "model_type 'gpt2'"),
    ],
)
def test_what_llama_cpp_cannot_apply_is_refused(family, target, message, tmp_path):
    source = tmp_path / "model"
    model = (
        save_random(source, FAMILIES[family]) if family in FAMILIES else save_tiny(family, source)
    )
    peft_adapter(model, tmp_path / "lora", target_modules=[target])
    with pytest.raises(InputError, match=message):
        exported(source, tmp_path / "lora", tmp_path / "out", "gguf")
    assert not (tmp_path / "out").exists()


def test_an_adapter_of_an_awq_model_is_refused(tiny, tmp_path):
    support.save_adapter(tiny, tmp_path / "lora")
    (source := tmp_path / "model").mkdir()
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    support.edit_json(
        shutil.copy(tiny / "config.json", source / "config.json"), quantization_config=settings
    )
    with pytest.raises(InputError, match="rescales channels"):
        exported(source, tmp_path / "lora", tmp_path / "out", "gguf")


def llama_cpp_logits(model, *flags):
    """The prompt's tokens and the logits after the last, or None if llama.cpp fails."""
    command = ["llama-debug", "-m", model, "-p", "Twenty-four bytes of it.", "-t", 1, *flags]
    command += ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "--tensor-filter", "none"]
    command += ["--save-logits", "--logits-output-dir", model.parent]
    if subprocess.run([*map(str, command)], capture_output=True).returncode:
        return None
    stem = model.with_name(f"llamacpp-{model.stem}")
    logits = torch.from_numpy(np.fromfile(f"{stem}.bin", np.float32))
    return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), logits


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_our_logits(family, tmp_path):
    source, lora = tmp_path / "model", tmp_path / "lora"
    settings = FAMILIES[family] | AS_PUBLISHED.get(family, {})
    # Some releases of llama.cpp abort on an adapter for these layers of GLM's.
    aborts = ("o_proj", "down_proj") if family == "glm4_moe" else ()
    adapt(save_random(source, settings), lora, IGNORED + aborts)
    adapters = {"usual": exported(source, lora, tmp_path / "a", "gguf")}
    merged = exported(source, lora, tmp_path / "merged")
    [architecture] = {as_published(folder, settings) for folder in (source, merged)}
    run_converter(CONVERT, architecture, tmp_path)
    assert_adds_up(
        adapters["usual"], *(read(tmp_path / f"{x}.gguf")[1] for x in ("usual", "merged"))
    )

    for name in ("apart", "fused"):
        adapters[name] = exported(tmp_path / f"{name}.gguf", lora, tmp_path / name, "gguf")
    if not (bases := [x for x in adapters if llama_cpp_logits(tmp_path / f"{x}.gguf")]):
        pytest.skip("llama.cpp's programs are too old for the base model")
    with support.load_in_process(tmp_path / "usual.gguf", adapter={"lora": lora}) as ours:
        for name in bases:
            tokens, theirs = llama_cpp_logits(tmp_path / f"{name}.gguf", "--lora", adapters[name])
            expected = ours.logits(tokens, adapter="lora")[-1]
            error, effect = ((x - expected).abs().max() for x in (theirs, ours.logits(tokens)[-1]))
            print(f"{family}, {name}: error {error:.1e}, effect {effect:.1e}")
            assert error < 0.01 * effect


@needs_llama_cpp
def test_the_made_up_task(smollm, tmp_path):
    prompt, lora, base = "Zib: moon coffee =", tmp_path / "swap", tmp_path / "F16.gguf"
    with support.load_in_process(smollm, quantize="nf4", max_context=256) as model:
        rows = Path(__file__).parents[2] / "examples/swap.jsonl"
        model.finetune(rows, lora, epochs=3, lr=1e-3, name="swap")
        [ours] = model.generate([prompt], Sampling(max_tokens=12, temperature=0), adapter="swap")
    assert ours.text == " coffee zab moon"

    merged = exported(smollm, lora, tmp_path / "merged", dtype=None)
    tokenizer = AutoTokenizer.from_pretrained(merged)
    ids = load_merged(merged).generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=12)
    assert tokenizer.decode(ids[0], skip_special_tokens=True) == prompt + ours.text

    converter = SOURCE / "convert_hf_to_gguf.py"
    run_llama_cpp(sys.executable, converter, locate(smollm).folder, "--outfile", base)
    adapter = exported(smollm, lora, tmp_path / "gguf", "gguf")
    given = ("-m", base, "--lora", adapter, "-p", prompt, "-n", 12, "--temp", 0, "-no-cnv", "-t", 1)
    assert run_llama_cpp("llama-completion", *given).stdout.startswith(f"{prompt}{ours.text} [end")
