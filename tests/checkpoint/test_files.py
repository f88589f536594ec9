import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from raysharded import InputError
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.config import LoadOptions
from raysharded.launch import Blueprint
from tests import support


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def refusal(folder, **options):
    with pytest.raises(InputError) as caught:
        support.load_in_process(folder, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_stage_reads_only_its_own_tensors(tiny, monkeypatch):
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
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unsupported architecture"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"hidden_size": None}, "needs hidden_size"),
        ({"num_key_value_heads": 3}, "cannot share 3"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "'spiral'"),
        ({"intermediate_size": 128}, "config.json implies [128, 64]"),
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
    assert "has neither model.safetensors" in refusal(folder)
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
    assert Blueprint(LoadOptions(model=folder)).tokenizer.encode("a")
    assert not (folder / "ran").exists()


def test_older_spelling_of_rope_scaling(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (folder / "config.json").write_text(json.dumps(config))
    spec = Blueprint(LoadOptions(model=folder)).spec
    assert spec.context == 512
    assert spec.rotary.frequencies[4] == pytest.approx(0.1 / 2)
