"""Each family as llama.cpp's own converter and quantizer write it, against transformers.

LLAMA_CPP_SOURCE names a checkout of llama.cpp, and `llama-quantize` is looked for on the PATH.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoint import gguf_models
from tests.checkpoint.gguf_models import FAMILIES
from tests.models.conformance import assert_matches, peft_adapter, save_random
from tests.support import load_in_process

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
pytestmark = pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP_SOURCE is not set")

# The converter accepts only the tokenizers of published models.
PRELUDE = """
import json, sys
import tests  # Before llama.cpp's package of that name can hide it.
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion, convert_hf_to_gguf, gguf
from tests.checkpoint.gguf_models import add_vocabulary
_, _, architecture, root = sys.argv
kind = conversion.get_model_class(architecture)
kind.set_vocab = lambda self: add_vocabulary(self.gguf_writer)
# transformers renames some values of config.json that the converter looks for.
conversion.ModelBase.load_hparams = staticmethod(
    lambda folder, *_, **__: json.loads((folder / "config.json").read_text())
)
flags = ["--outtype", "f32", *["--no-mtp"] * kind.supports_mtp_export]
"""
CONVERT = """
can_fuse = gguf.MODEL_TENSOR.FFN_GATE_UP_EXP in gguf.MODEL_TENSORS[kind.model_arch]
for folder, name, more in (
    ("model", "f32", []),
    ("numbered", "numbered", []),
    ("model", "fused", ["--fuse-qkv", *["--fuse-gate-up-exps"] * can_fuse]),
):
    sys.argv = ["", f"{root}/{folder}", "--outfile", f"{root}/{name}.gguf", *flags, *more]
    convert_hf_to_gguf.main()
"""


def run_converter(script, architecture, root):
    command = [sys.executable, "-c", PRELUDE + script, SOURCE, architecture, root]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def as_published(folder, settings):
    """The converter reads some things only as publishers spell them."""
    config = json.loads((folder / "config.json").read_text())
    text, settings = (each.get("text_config", each) for each in (config, settings))
    text |= {key: settings[key] for key in ("layer_types", "rotary_dim") if key in settings}
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {str(index): index for index in range(gguf_models.VOCAB_SIZE)}
    tokenizer = {"model": {"vocab": vocabulary}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return config["architectures"][0]


@pytest.fixture(scope="module", params=FAMILIES)
def converted(request, tmp_path_factory):
    root, settings = tmp_path_factory.mktemp("gguf"), FAMILIES[request.param] | {"hidden_size": 256}
    model = save_random(root / "model", settings)
    gguf_models.numbered(model).save_pretrained(root / "numbered")
    [architecture] = {as_published(root / name, settings) for name in ("model", "numbered")}
    run_converter(CONVERT, architecture, root)
    return root, model


def check_packed(path, model):
    numbers = gguf_models.read(path.with_name("numbered.gguf"))[1]
    oracle = gguf_models.with_values_of(path, numbers, model)
    adapted = peft_adapter(oracle, path.with_suffix(""), target_modules="all-linear")
    with load_in_process(path, stages=2, adapter={"lora": path.with_suffix("")}) as ours:
        assert ours._runtime.checkpoint.storage.method == "gguf"
        assert_matches(ours, oracle)
        assert_matches(ours, adapted, "lora")


@pytest.mark.parametrize("name", ["f32", "fused"])
def test_as_converted(converted, name):
    root, model = converted
    with load_in_process(root / f"{name}.gguf") as ours:
        assert_matches(ours, model)


def test_a_mix_of_types(converted):
    root, model = converted
    metadata, tensors = gguf_models.read(root / "f32.gguf")
    path = root / "mixed.gguf"
    check_packed(
        gguf_models.write(path, metadata, tensors, gguf_models.mixed_types(tensors)), model
    )


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama-quantize is absent")
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q3_K_M"])
def test_as_quantized(converted, kind):
    root, model = converted
    command = ["llama-quantize", root / "f32.gguf", root / f"{kind}.gguf", kind, "1"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if "unknown model architecture" in done.stderr:
        pytest.skip("llama-quantize is older than this architecture")
    assert done.returncode == 0, done.stderr[-1000:]
    check_packed(root / f"{kind}.gguf", model)
