import json
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

from raysharded.checkpoint.tensors import TensorFiles
from raysharded.config import LoadOptions
from raysharded.launch import Launcher
from tests import support
from tests.checkpoint.packers import Packing, pack_folder
from tests.support import refusal


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def test_each_tensor_is_read_once(tiny, monkeypatch):
    reads, read = [], TensorFiles.read
    monkeypatch.setattr(
        TensorFiles, "read", lambda s, name, *r: reads.append(name) or read(s, name, *r)
    )
    support.load_in_process(tiny, stages=3).close()
    assert sorted(reads) == sorted(load_file(tiny / "model.safetensors"))


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_truncated_weights(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    assert f"{path} is truncated" in refusal(folder)


def test_missing_shard(tmp_path):
    shard = sorted(support.save_llama(tmp_path, shard_size="200KB").glob("*.safetensors"))[1]
    shard.unlink()
    assert f"{shard} is missing" in refusal(tmp_path)


def test_an_index_stays_in_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    index = {"weight_map": {"lm_head.weight": "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "in its own folder" in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5", "architectures": ["T5EncoderModel"]}, "T5EncoderModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unsupported architecture"),
        ({"quantization_config": {"quant_method": "exl2"}}, "quant_method 'exl2'"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "turns on dual_chunk_attention"),
        ({"hidden_act": "wobble"}, "'wobble'"),
        ({"max_position_embeddings": 0}, "out of range"),
        ({"hidden_size": None}, "needs hidden_size"),
        ({"num_key_value_heads": 3}, "cannot share 3"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "'spiral'"),
        ({"intermediate_size": 128}, "the config implies [128, 64]"),
        ({"num_hidden_layers": 6}, "lack model.layers.5"),
        ({"num_hidden_layers": 4}, "holds model.layers.4"),
    ],
)
def test_configs_that_cannot_run(folder, changes, message):
    support.edit_json(folder / "config.json", **changes)
    assert message in refusal(folder)


def test_damaged_values(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.3.mlp.up_proj.weight"][7, 7] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    assert "model.layers.3.mlp.up_proj.weight" in refusal(folder, quantize="int4")


def test_things_that_are_not_models(folder, tmp_path):
    assert "There is no folder" in refusal(tmp_path / "absent")
    assert "has no config.json" in refusal(tmp_path)
    assert "is a file" in refusal(folder / "config.json")
    (folder / "model.safetensors").unlink()
    assert "has no weights" in refusal(folder)
    (folder / "config.json").write_text("{")
    assert "not valid JSON" in refusal(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_configs_saved_by_windows_editors(tiny, folder, name, encoding):
    (folder / name).write_bytes((folder / name).read_text().replace("\n", "\r\n").encode(encoding))
    with support.load_in_process(folder) as saved, support.load_in_process(tiny) as clean:
        assert saved.generate(["the"], support.greedy(4)) == clean.generate(
            ["the"], support.greedy(4)
        )


def test_a_checkpoint_s_code_never_runs(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    support.edit_json(folder / "config.json", auto_map={"AutoConfig": "custom.Config"})
    support.edit_json(
        folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", None]}
    )
    assert Launcher(LoadOptions(model=folder)).checkpoint.tokenizer.encode("a")
    assert not (folder / "ran").exists()


def test_older_spelling_of_rope_scaling(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (folder / "config.json").write_text(json.dumps(config))
    spec = Launcher(LoadOptions(model=folder)).checkpoint.spec
    assert (spec.context, spec.longest_context) == (256, 512)
    assert Launcher(LoadOptions(model=folder, max_context=512)).plan().limits.context == 512
    assert spec.rotary.frequencies[4] == pytest.approx(0.1 / 2)


def take_tensors(folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def as_views(tensors):
    """Of one storage, and transposed in it."""
    flat = torch.cat([tensor.t().flatten() for tensor in tensors.values()])
    pieces = flat.split([tensor.numel() for tensor in tensors.values()])
    return {n: p.view(t.t().shape).t() for (n, t), p in zip(tensors.items(), pieces, strict=True)}


def rezip(path, compression):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(name, data)


SAVERS = {
    "plain": torch.save,
    "wrapped": lambda t, path: torch.save({"state_dict": t, "epoch": 3}, path),
    "parameters": lambda t, path: torch.save(
        {n: torch.nn.Parameter(v) for n, v in t.items()}, path
    ),
    "views": lambda t, path: torch.save(as_views(t), path),
    "before 1.6": lambda t, path: torch.save(
        as_views(t), path, _use_new_zipfile_serialization=False
    ),
    "compressed": lambda t, path: (torch.save(t, path), rezip(path, zipfile.ZIP_DEFLATED)),
    "zipped again": lambda t, path: (torch.save(t, path), rezip(path, zipfile.ZIP_STORED)),
    "misnamed safetensors": save_file,
}


@pytest.mark.parametrize("how", SAVERS)
def test_a_pickle_reads_the_same_however_it_was_saved(folder, oracle, how, monkeypatch):
    monkeypatch.setattr("raysharded.checkpoint.loader._CHUNK_WEIGHTS", 1)
    SAVERS[how](take_tensors(folder), folder / "my model.pt")
    torch.save(range(3), folder / "training_args.bin")
    save_file({"logits": torch.ones(3)}, folder / "expected.safetensors")
    with support.load_in_process(folder, stages=2) as model:
        support.assert_matches(model, oracle)


@pytest.mark.parametrize("with_index", [True, False])
def test_bin_shards_of_early_llama(folder, oracle, with_index):
    tensors, shards = take_tensors(folder), {}
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    for index, name in enumerate(tensors):
        shards[name] = f"pytorch_model-0000{index % 3 + 1}-of-00003.bin"
    for file in set(shards.values()):
        torch.save({name: tensors[name] for name in tensors if shards[name] == file}, folder / file)
    if with_index:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    support.edit_json(folder / "config.json", architectures=["LLaMAForCausalLM"], pad_token_id=-1)
    with support.load_in_process(folder, stages=3) as model:
        support.assert_matches(model, oracle)
    (missing := folder / "pytorch_model-00002-of-00003.bin").unlink()
    assert f"{missing} is missing" in refusal(folder)


def test_finding_a_quantizer_s_file(tiny, folder):
    def method(**options):
        with support.load_in_process(folder, **options) as model:
            return model._runtime.plan.storage.method

    pack_folder(folder, Packing("early"))
    torch.save(take_tensors(folder), folder.parent / "model-4bit.pt")
    left_over = {"weight_map": {"lm_head.weight": "pytorch_model-00001-of-00002.bin"}}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(left_over))
    assert method() == "gptq"
    shutil.copy(tiny / "model.safetensors", folder)
    assert (method(), method(wbits=4), method(wbits=16)) == ("none", "gptq", "none")
    for name in ("a.pt", "b.pt"):
        shutil.copy(folder.parent / "model-4bit.pt", folder / name)
    assert "several sets of weights: a.pt, b.pt" in refusal(folder, wbits=4)
    assert method(weights="b.pt") == "gptq"
    assert "There is no file c.pt" in refusal(folder, weights="c.pt")


def test_flags_and_pointers_do_not_change_which_model_loads(tiny, folder, tmp_path):
    def label(model=folder, **options):
        with support.load_in_process(model, **options) as loaded:
            return loaded._runtime.plan.storage.label

    (shelf := tmp_path / "models").mkdir()
    for name, group in (("m-4bit", -1), ("m-4bit-32g", 32)):
        pack_folder(
            other := shutil.copytree(tiny, tmp_path / name), Packing("grouped", group=group)
        )
        torch.save(load_file(other / "model.safetensors"), shelf / f"{name}.pt")
    pack_folder(folder, Packing("awq", group=32))
    (link := shelf / "m-hf").symlink_to(folder)
    assert label(link, wbits=4).startswith("AWQ")
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert label(link, groupsize=32) == "GPTQ 4-bit in groups of 32"
    assert label(link, groupsize=-1) == "GPTQ 4-bit"


def test_another_config_beside_the_weights_is_pointed_out(tiny, folder, logged):
    support.edit_json(folder / "config.json", rms_norm_eps=1e-3, use_cache=None, torch_dtype="auto")
    support.load_in_process(tiny, weights=folder).close()
    assert "differs from the config of --model (in norm_eps)" in logged.text


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_holds_code(folder, zipped):
    content = take_tensors(folder) | {"extra": Payload(folder / "ran")}
    torch.save(content, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert f"{folder / 'pytorch_model.bin'} holds code" in refusal(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("kept", [1, 4, 3000, -30])
def test_a_truncated_pickle(folder, kept):
    torch.save(take_tensors(folder), path := folder / "llama-4bit.pt")
    path.write_bytes(path.read_bytes()[:kept])
    assert f"{path} is truncated" in refusal(folder)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "pytorch_model.bin", "4bit.pt", "tokenizer.json"]
)
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
            "a Git LFS pointer",
        ),
        (b"<!DOCTYPE html><html>", "a web page"),
        (b"tjgg\3\0\0\0", "in llama.cpp's early GGML format"),
    ],
    ids=["lfs", "html", "ggml"],
)
def test_something_else_in_a_file_s_place(folder, name, content, cause):
    if "tokenizer" not in name:
        take_tensors(folder)
    (folder / name).write_bytes(content)
    assert f"{folder / name} is {cause}" in refusal(folder)


def test_exl2_without_a_config_that_says_so(folder):
    tensors = take_tensors(folder)
    tensors["model.layers.0.mlp.up_proj.q_weight"] = tensors.pop(
        "model.layers.0.mlp.up_proj.weight"
    )
    save_file(tensors, folder / "output.safetensors")
    assert f"{folder / 'output.safetensors'} is in EXL2 format" in refusal(folder)
