"""The `generate` lines of llmtune and falcontune, with presets shrunk to small models."""

import io
import json
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from raysharded import Sampling
from raysharded.config import LoadOptions
from raysharded.launch import Launcher
from tests import support
from tests.checkpoint.packers import Packing, pack_folder
from tests.cli.older_tools import LONG, WITH_INPUT, WITHOUT_INPUT, shrink


@pytest.fixture
def llmtune(tmp_path, monkeypatch):
    dense = pack_folder(support.save_llama(tmp_path / "hub", **LONG), Packing("early"))
    torch.save(load_file(tmp_path / "hub/model.safetensors"), tmp_path / "llama-65b-4bit.pt")
    support.save_adapter(dense, tmp_path / "alpaca-adapter")
    shrink(monkeypatch, "llama-65b-4bit", tmp_path / "hub")
    monkeypatch.chdir(tmp_path)
    return shlex.split("generate --model llama-65b-4bit --weights llama-65b-4bit.pt")


def test_llmtune_s_prompt(run, llmtune, requests):
    code, out, err = run(*llmtune, "--prompt", "the", "--top_k=7")
    assert code == 0 and out.startswith("the") and "preset of llmtune" in err
    assert requests == [("the", Sampling(min_tokens=8, max_tokens=198, top_p=0.95, top_k=7), None)]


def test_what_else_lies_beside_a_preset_s_weights_is_passed_over(run, llmtune, tmp_path, requests):
    (tmp_path / "config.json").write_text("// another program's")
    other = Tokenizer(models.WordLevel({"x": 0}, unk_token="x"))
    PreTrainedTokenizerFast(tokenizer_object=other).save_pretrained(tmp_path)
    assert run(*llmtune, "--prompt", "the", "--max-length", 4)[0] == 0
    assert requests[0][0] == "the"


def test_a_stray_byte_at_a_terminal_spoils_one_line(run, tiny, requests, monkeypatch):
    typed = io.TextIOWrapper(io.BytesIO(b"caf\xe9\na\n"), encoding="utf-8")
    monkeypatch.setattr(typed, "isatty", lambda: True)
    monkeypatch.setattr("sys.stdin", typed)
    code, _, err = run("generate", "--model", tiny, "--interactive", "--max-new-tokens", 1)
    assert (code, len(requests)) == (0, 1) and "not valid Unicode" in err


def test_llmtune_s_instruction(run, llmtune, requests):
    flags = ["--adapter", "alpaca-adapter", "--instruction", "Write a recipe"]
    assert "--max-length of 200 leaves none" in run(*llmtune, *flags)[2]
    assert run(*llmtune, *flags, "--max-length", 260, "--temperature", 0.5)[0] == 0
    [(text, sampling, adapter)] = requests
    assert (text, adapter) == (WITH_INPUT.format("Write a recipe", ""), "alpaca-adapter")
    assert sampling.temperature == 0.5 and 0 < sampling.max_tokens < 60


def test_falcontune_with_an_adapter_and_chinese(run, tmp_path, monkeypatch, requests):
    folder = support.save_llama(tmp_path / "falcon", model_type="falcon", **LONG)
    (dense := tmp_path / "dense").mkdir()
    support.load_oracle(folder, support.through_quantizing("int8", 0)).save_pretrained(dense)
    tuned = support.save_adapter(dense, tmp_path / "lora", target_modules=["query_key_value"])
    shrink(monkeypatch, "falcon-7b", folder)
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeff你好\r\n\n"))
    line = f"""generate --interactive --model falcon-7b --weights {folder} --lora_apply_dir
        {tmp_path}/lora --max_new_tokens=9 --use_cache --backend triton --instruction 怎样煮面"""

    code, out, err = run(
        *shlex.split(line), "--json", "--stages", 2, "--dtype", "float32", "--ignore_eos"
    )

    assert code == 0 and "Weights int8" in err
    assert [text for text, _, _ in requests] == [
        WITH_INPUT.format(x, "") for x in ("怎样煮面", "你好")
    ]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for (text, _, _), answer in zip(requests, map(json.loads, out.splitlines()), strict=True):
        assert answer["token_ids"] == support.oracle_greedy(tuned, tokenizer.encode(text), 9)


@pytest.mark.parametrize(
    ("flags", "temperature"), [(["--do_sample"], 0.8), (["--temperature", 2], 0)]
)
def test_falcontune_samples_only_when_told(
    run, tmp_path, monkeypatch, requests, flags, temperature
):
    pack_folder(support.save_llama(tmp_path, model_type="falcon"), Packing("gptq", group=64))
    shrink(monkeypatch, "falcon-7b-instruct-4bit", tmp_path)
    weights = shutil.move(
        tmp_path / "model.safetensors", tmp_path / "gptq_model-4bit-64g.safetensors"
    )
    loading = ["--model", "falcon-7b-instruct-4bit", "--weights", weights, "--max_context", 16]
    assert run("generate", *loading, "--prompt", "a", *flags)[0] == 0
    assert requests[0][1] == Sampling(max_tokens=400, top_p=0.95, top_k=40, temperature=temperature)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("llama-7b-4bit", 6.74),
        ("llama-13b-4bit", 13.02),
        ("llama-30b-4bit", 32.53),
        ("llama-65b-4bit", 65.29),
        ("falcon-7b-instruct-4bit", 6.92),
        ("falcon-40b", 41.3),
    ],
)
def test_presets_have_the_real_models_sizes(name, billions, monkeypatch):
    monkeypatch.delattr("raysharded.checkpoint.locate.locate")
    spec = Launcher(LoadOptions(model=name, gpu_memory=[40, 40])).plan().footprint.spec
    linears = sum(linear.inputs * linear.outputs for linear in spec.linears())
    embedding = 0 if spec.tied else spec.vocab_size * spec.hidden_size
    assert (linears + embedding) / 1e9 == pytest.approx(billions, abs=0.01)


def test_without_a_preset_the_template_is_alpaca_lora_s(run, tmp_path, requests, script):
    script("▁", "▁a", "▁", "b", "▁", "</s>")
    line = ["generate", "--model", support.save_llama(tmp_path, **LONG), "--instruction", "Add {x}"]
    assert run(*line)[:2] == run(*line, "--input", "1 2")[:2] == (0, "a b\n")
    texts = [WITHOUT_INPUT.format("Add {x}"), WITH_INPUT.format("Add {x}", "1 2")]
    assert [text for text, _, _ in requests] == texts


def test_an_interactive_chat_remembers_what_fits(run, tiny, requests, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n" + "c" * 30 + "\n"))
    flags = ["--max-context", 48, "--max-new-tokens", 1, "--json", "--ignore-eos"]
    code, out, err = run("generate", "--model", tiny, "--interactive", *flags)
    first = json.loads(out.splitlines()[0])["text"]
    assert [text for text, _, _ in requests] == ["[a]:", f"[a][{first}][b]:", f"[{'c' * 30}]:"]
    assert code == 0 and "oldest turn is forgotten" in err


@pytest.mark.parametrize("named", ["{}", "{}/pytorch_model.bin", "mine={}"])
def test_a_checkpoint_of_falcontune_serves_as_an_adapter(run, tiny, tmp_path, named):
    tuned = support.save_adapter(tiny, tmp_path)
    (inner := tmp_path / "checkpoint-50").mkdir()
    torch.save(load_file(tmp_path / "adapter_model.safetensors"), inner / "pytorch_model.bin")
    line = ["--lora_apply_dir", named.format(inner), "--prompt", "the", "--max_new_tokens", 8]
    _, out, _ = run("generate", "--model", tiny, *line, "--ignore_eos", "--json")
    prompt = [1, support.VOCABULARY["▁the"]]
    assert json.loads(out)["token_ids"] == support.oracle_greedy(tuned, prompt, 8)


def test_a_preset_that_cannot_run_is_refused_by_name(run):
    assert "ALiBi" in run("generate", "--model", "falcon-rw-1b", "--prompt", "a")[2]
