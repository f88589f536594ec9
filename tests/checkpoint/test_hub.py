"""Quantizers' repositories on a stand-in for the hub, whose large files come on demand."""

import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest

from raysharded.config import LoadOptions
from raysharded.launch import Launcher
from tests import support
from tests.checkpoint.packers import Packing, pack_folder

NAME = "gptq_model-4bit-32g.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder of repositories, and the files that have been downloaded."""
    root, downloaded = tmp_path / "hub", []

    def download(name, filename, **_):
        (snapshot := tmp_path / "cache" / name).mkdir(parents=True, exist_ok=True)
        if not (snapshot / filename).exists():
            (snapshot / filename).symlink_to(root / name / filename)
            downloaded.append(filename)
        return snapshot / filename

    def listing(name, revision=None):
        return [path.name for path in (root / name).iterdir() if path.is_file()]

    def snapshot(name, allow_patterns, **_):
        wanted = [file for file in listing(name) if any(fnmatch(file, p) for p in allow_patterns)]
        [folder] = {download(name, file).parent for file in wanted}
        return folder

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", listing)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    return root, downloaded


@pytest.mark.parametrize(
    "options",
    [
        {"model": "them/packed"},
        {"model": "them/packed", "weights": NAME},
        {"model": "them/dense", "weights": "them/packed"},
    ],
    ids=range(3),
)
def test_planning_downloads_no_weights_and_loading_finds_them(tiny, hub, options):
    root, downloaded = hub
    shutil.copytree(tiny, root / "them/dense")
    packed = shutil.copytree(tiny, root / "them/packed")
    tuned = support.save_adapter(
        pack_folder(packed, Packing("gptq_v2", group=32)), root / "me/lora"
    )
    (packed / "model.safetensors").rename(packed / NAME)

    plan = Launcher(LoadOptions(gpu_memory=[2], **options)).plan()
    assert plan.storage.label == "GPTQ 4-bit in groups of 32"
    assert not [file for file in downloaded if file.endswith(".safetensors")]

    name, weights = options["model"], options.get("weights")
    with support.load_in_process(name, weights=weights, adapter="me/lora") as model:
        support.assert_matches(model, tuned, adapter="lora")
    assert "model.safetensors" not in downloaded
