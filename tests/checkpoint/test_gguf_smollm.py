"""SmolLM2, converted and quantized by llama.cpp, against llama.cpp."""

import json
import re
import sys

import pytest
import torch

from raysharded import Sampling
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.locate import locate
from raysharded.config import LoadOptions
from tests import support
from tests.checkpoint.tiny_gguf import SOURCE, run_llama_cpp

TEXT = SOURCE / "CONTRIBUTING.md"
WINDOW, WINDOWS = 256, 8


@pytest.fixture(scope="module")
def converted(request, tmp_path_factory):
    if not (converter := SOURCE / "convert_hf_to_gguf.py").is_file():
        pytest.skip("LLAMA_CPP_SOURCE does not name llama.cpp's source")
    folder = locate(request.getfixturevalue("smollm")).folder
    path = tmp_path_factory.mktemp("smollm") / "F16.gguf"
    run_llama_cpp(sys.executable, converter, folder, "--outtype", "f16", "--outfile", path)
    return path


@pytest.fixture(scope="module", params=["Q4_K_M", "Q8_0", "IQ4_XS"])
def file(request, converted):
    run_llama_cpp(
        "llama-quantize", converted, path := converted.with_stem(request.param), request.param
    )
    return path


@pytest.fixture(scope="module")
def model(file):
    with support.load_in_process(file, max_context=WINDOW, max_adapters=1) as model:
        yield model


def test_it_chats(model):
    chat = [
        {"role": "user", "content": "What is the capital of Italy?"},
        {"role": "assistant", "content": "Rome."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    [output] = model.generate([chat], Sampling(max_tokens=20, temperature=0))
    assert "Paris" in output.text
    assert output.finish_reason == "stop"


def test_tokens_and_perplexity(file, model):
    tokens = Checkpoint(LoadOptions(model=file)).tokenizer.encode(TEXT.read_text())
    given = ("-m", file, "-f", TEXT, "--no-escape")
    assert tokens == json.loads(run_llama_cpp("llama-tokenize", *given, "--ids").stdout)

    result = run_llama_cpp("llama-perplexity", *given, "-c", WINDOW, "--chunks", WINDOWS, "-t", 1)
    theirs = float(re.search(r"PPL = ([\d.]+)", result.stdout + result.stderr)[1])
    # It scores the second half of each window.
    windows, half = torch.tensor(tokens[: WINDOW * WINDOWS]).view(WINDOWS, WINDOW), WINDOW // 2
    losses = [
        torch.nn.functional.cross_entropy(model.logits(w.tolist())[half:-1], w[half + 1 :])
        for w in windows
    ]
    ours = torch.stack(losses).mean().exp().item()
    print(f"{file.stem}: {ours:.4f}, and {theirs:.4f} in llama.cpp")
    assert ours == pytest.approx(theirs, rel=0.01)


def test_an_adapter_lowers_the_loss(model, tmp_path):
    rows = [{"instruction": f"Who keeps door {n}?", "output": "Zorblat keeps it."} for n in (1, 2)]
    losses = model.finetune(rows, tmp_path, steps=5, lr=2e-3, batch_size=2, warmup_steps=0).losses
    assert losses[-1] < 0.7 * losses[0]
