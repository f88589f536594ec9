"""Finding and checking a GGUF model on this machine."""

import json
import shutil
import struct
import subprocess
import sys

import gguf
import pytest
import torch

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.gguf.header import read_header
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from raysharded.launch import Launcher
from tests import support
from tests.checkpoint.tiny_gguf import METADATA, run_llama_cpp, write, write_llama
from tests.support import refusal

PROMPT = support.random_prompt(12)


@pytest.fixture
def file(tmp_path):
    return write_llama(tmp_path / "tiny-Q8_0.gguf")


@pytest.fixture
def parts(tmp_path):
    return write_llama(tmp_path / "set/tiny.gguf", split_max_tensors=15)


def logits(model, **options):
    with support.load_in_process(model, **options) as loaded:
        return loaded.logits(PROMPT)


def opened(model, **options):
    return Checkpoint(LoadOptions(model=model, **options))


def test_the_header_is_what_the_gguf_package_reads(file):
    ours, theirs = read_header(file), gguf.GGUFReader(file)
    keys = [key for key in theirs.fields if not key.startswith("GGUF.")]
    assert ours.metadata == {key: theirs.fields[key].contents() for key in keys}
    assert len(ours.tensors) == len(theirs.tensors)
    for tensor in theirs.tensors:
        shape = tuple(tensor.shape.tolist()[::-1])
        assert ours.tensors[tensor.name][1:3] == (tensor.tensor_type.name, shape)
        assert ours.read(tensor.name) == tensor.data.tobytes()


def test_every_way_to_name_it(file, parts, tmp_path):
    write(tmp_path / "set/mmproj-F16.gguf", {}, architecture="clip")
    (tmp_path / "set/config.json").write_text("{}")  # Quantizers leave the original's.
    blob = shutil.copy(file, tmp_path / "sha256-0123")  # As Ollama stores it.
    expected = logits(file)
    assert len(parts) == 3
    for name in (blob, tmp_path / "set", parts[1]):
        assert torch.allclose(logits(name, stages=2), expected, atol=1e-5)


def test_a_set_from_llama_cpp(file, tmp_path):
    run_llama_cpp(
        "llama-gguf-split",
        "--split-max-tensors",
        9,
        "--no-tensor-first-split",
        file,
        tmp_path / "set",
    )
    assert logits(min(tmp_path.glob("set-*"))).equal(logits(file))


def test_other_weights_beside_it_come_first(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "both")
    file = write_llama(folder / "tiny-Q8_0.gguf")
    assert opened(folder).spec.num_layers == 5
    assert opened(file).spec.num_layers == 4


def test_several_models_are_listed_with_whether_each_fits(tmp_path):
    for kind in ("F32", "Q4_0", "Q8_0"):
        write_llama(tmp_path / f"tiny-{kind}.gguf", kind=kind)
    write(tmp_path / "tiny-UD-IQ1_S.gguf", {})
    cut = write_llama(tmp_path / "tiny-F16.gguf", kind="F16")
    cut.write_bytes(cut.read_bytes()[:-9])
    options = {"max_context": 256, "max_adapters": 0, "dtype": "float32", "quantize": "none"}

    def fits(kind, budget):
        model = tmp_path / f"tiny-{kind}.gguf"
        try:
            return bool(Launcher(LoadOptions(model=model, gpu_memory=[budget], **options)).plan())
        except InputError:
            return False

    low, high = 0, 4
    while not fits("Q8_0", budget := (low + high) / 2) or fits("F32", budget):
        low, high = (low, budget) if fits("Q8_0", budget) else (budget, high)
    with pytest.raises(InputError, match="has several GGUF models") as caught:
        Launcher(LoadOptions(model=tmp_path, gpu_memory=[budget], **options))
    rows = [line.split(maxsplit=3) for line in str(caught.value).splitlines()[1:]]
    assert rows.pop(3)[3].startswith(f"{cut} is truncated")
    assert [(name, remark) for name, _, _, remark in rows] == [
        (f"{tmp_path}/tiny-UD-IQ1_S.gguf", "not supported"),
        (f"{tmp_path}/tiny-Q4_0.gguf", "fits"),
        (f"{tmp_path}/tiny-Q8_0.gguf", "fits"),
        (f"{tmp_path}/tiny-F32.gguf", "does not fit"),
    ]
    assert float(rows[2][1]) == round((tmp_path / "tiny-Q8_0.gguf").stat().st_size / 1024, 1)
    with pytest.raises(InputError, match=r"Q8_0.* fits\n(.*\n)?.*F32.* fits with offloading"):
        Launcher(LoadOptions(model=tmp_path, gpu_memory=[budget], cpu_memory=1, **options))


def test_the_list_says_where_the_context_would_be_short(tmp_path):
    for kind, context in (("Q4_0", 256), ("Q8_0", 2**15)):
        write_llama(tmp_path / f"tiny-{kind}.gguf", {"llama.context_length": context}, kind)
    with pytest.raises(InputError) as caught:
        Launcher(LoadOptions(model=tmp_path, gpu_memory=[2], kv_memory="4MiB"))
    remarks = [line.split(maxsplit=3)[3] for line in str(caught.value).splitlines()[1:]]
    assert remarks == ["fits", "fits with a short context"]


def test_loading_flags(file, tiny):
    assert opened(file, hf_overrides={"max_position_embeddings": 64}).spec.context == 64
    assert "Give it as --model" in refusal(tiny, weights=file)
    assert "Give it as --model" in refusal(tiny, weights=file.parent)
    assert "Leave --weights out" in refusal(file, weights=tiny)
    assert f"{file} is a GGUF file" in refusal(tiny, adapter=file)
    assert "--hf-overrides" in refusal(file, hf_overrides={"num_hidden_layers": 2})
    assert "--revision is for a model on the hub" in refusal(file, revision="main")
    assert "There is no file" in refusal(file.with_name("absent.gguf"))
    with support.load_in_process(file, random_weights=True) as model:
        assert not model.logits(PROMPT).allclose(logits(file))
    assert opened(file, random_weights=True).storage.label == opened(file).storage.label


def test_an_adapter_is_trained_on_it_and_names_it(file, tmp_path):
    rows = [{"instruction": "the", "output": "a the"}] * 4
    with support.load_in_process(file, stages=2) as model:
        losses = model.finetune(rows, tmp_path / "lora", steps=4, lr=1e-2, batch_size=2).losses
    assert losses[-1] < losses[0]
    config = json.loads((tmp_path / "lora/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(file)


@pytest.mark.parametrize(
    ("kept", "cause"),
    [(0, "is not a GGUF file"), (10, "ends inside"), (900, "ends inside"), (-1, "tensors need")],
)
def test_a_cut_file(file, kept, cause):
    file.write_bytes(file.read_bytes()[:kept])
    assert str(file) in (message := refusal(file))
    assert cause in message


def test_a_set_that_is_not_whole(parts, tmp_path):
    lone = shutil.copy(parts[0], tmp_path / "renamed.gguf")
    assert f"{lone} is part 1 of 3" in refusal(lone)
    shutil.copy(parts[2], parts[1])
    assert f"{parts[1]} is part 3 of 3" in refusal(parts[0])
    shutil.copy(write_llama(tmp_path / "other/tiny.gguf", split_max_tensors=16)[1], parts[1])
    assert "not of one set" in refusal(parts[0])
    parts[1].unlink()
    assert f"{parts[1]} is missing" in refusal(parts[0])
    assert f"{parts[1]} is missing" in refusal(parts[0].parent)


@pytest.mark.parametrize(
    ("changes", "settings", "cause"),
    [
        ({}, {"architecture": "wobble"}, "has the architecture 'wobble'"),
        ({}, {"architecture": "clip"}, "is a projector"),
        ({"general.type": "adapter"}, {}, "is a LoRA adapter"),
        ({}, {"endianess": gguf.GGUFEndian.BIG, "kind": "F32"}, "is for big-endian machines"),
        ({"llama.block_count": 2**31 - 1}, {}, "llama.block_count is 2147483647"),
        ({"general.alignment": 48}, {}, "its alignment is 48"),
    ],
)
def test_what_is_no_model_of_ours(tmp_path, changes, settings, cause):
    path = write_llama(tmp_path / "model.gguf", changes, **settings)
    assert (message := refusal(path)).startswith(str(path))
    assert cause in message


def test_a_vocabulary_alone(tmp_path):
    assert "has no tensors" in refusal(write(tmp_path / "vocabulary.gguf", METADATA))


@pytest.mark.parametrize(
    ("after", "skip", "value", "cause"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "version 1 of GGUF"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "claims 1,152,921,504,606,846,976 tensors"),
        (b"GGUF", 12, struct.pack("<Q", 2**40), "claims 1,099,511,627,776 keys"),
        (b"GGUF", 20, struct.pack("<Q", 2**40), "claims 1,099,511,627,808 bytes"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**32), "claims 4,294,967,296 values"),
        (b"token_embd.weight", 0, struct.pack("<I", 2**31), "claims 2,147,483,648 dimensions"),
        (b"token_embd.weight", 4, struct.pack("<2Q", 2**40, 2**40), "cannot be"),
        (b"rope_freqs.weight", 4, struct.pack("<Q", 2**50), "tensors need"),
        (b"token_embd.weight", 20, struct.pack("<I", 137), "token_embd.weight as type 137"),
    ],
)
def test_what_a_header_claims(file, after, skip, value, cause):
    content = bytearray(file.read_bytes())
    start = content.index(after) + len(after) + skip
    content[start : start + len(value)] = value
    file.write_bytes(content)
    assert (message := refusal(file)).startswith(str(file))
    assert cause in message


def test_fuzz():
    command = [sys.executable, "-m", "tests.checkpoint.fuzz_gguf", "--rounds", "400"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stdout + result.stderr
    counts = json.loads(result.stdout)
    assert min(counts["opened"], counts["refused"]) > 20
