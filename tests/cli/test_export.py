"""`raysharded export`: its flags, and its output folder."""

import json
import shutil

import pytest

from raysharded.export import shards
from raysharded.export.folder import new_folder
from tests import support
from tests.export.adapters import write_notes


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    support.save_adapter(tiny, folder := tmp_path_factory.mktemp("lora"))
    write_notes(folder, template="alpaca-lora", quantize="int8")
    return folder


@pytest.fixture
def export(run, tiny, lora):
    return lambda output, *flags: run("export", tiny, "--adapter", lora, "--output", output, *flags)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_merged_model(export, run, tiny, lora, tmp_path):
    code, out, err = export(output := tmp_path / "new/merged", "--dtype", "float32")
    assert (code, out) == (0, f"{output}\n")
    assert "(int8)" in err and "### Instruction" in err and "warning" not in err
    assert names(output.parent) == ["merged"]
    asked = ("--chat", "Hi", "--max-new-tokens", 8, "--dtype", "float32")
    served = run("generate", tiny, "--adapter", lora, *asked)
    assert served[0] == 0 and run("generate", output, *asked)[:2] == served[:2]


def test_other_weights_than_the_trained_ones(export, tmp_path):
    code, _, err = export(tmp_path, "--quantize", "none")
    assert code == 0 and "trained on other weights (int8)" in err


def test_a_gguf_adapter_in_an_empty_folder(export, tmp_path):
    code, out, _ = export(tmp_path, "--format", "gguf", "--json")
    assert (code, json.loads(out)) == (0, {"output": str(tmp_path / "adapter.gguf")})
    assert names(tmp_path) == ["adapter.gguf", "chat_template.jinja"]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        *((".", "is not empty"), ("a", "is a file"), ("a/b", "Cannot make")),
        *(("b.gguf", "is a folder"), ("b.safetensors", "is a folder")),
    ],
)
def test_outputs_that_are_refused(export, tmp_path, output, message):
    (tmp_path / "a").write_text("mine")
    code, _, err = export(tmp_path / output)
    assert code == 2 and message in err
    assert names(tmp_path) == ["a"]


def test_a_link_to_nothing_is_refused_before_the_work(export, tmp_path):
    (tmp_path / "out").symlink_to("unmounted")
    code, _, err = export(tmp_path / "out")
    assert code == 2 and "link to unmounted, which does not exist" in err and "Merging" not in err


def test_one_adapter_is_needed(export, run, tiny, lora, tmp_path):
    assert "with --adapter" in run("export", tiny, "--output", tmp_path)[2]
    assert "--use-adapter" in export(tmp_path, "--adapter", f"other={lora}")[2]
    assert export(tmp_path, "--adapter", f"other={lora}", "--use-adapter", "other")[0] == 0


@pytest.mark.parametrize("file_format", ["safetensors", "gguf"])
def test_the_disk_is_checked_first(export, tmp_path, monkeypatch, file_format):
    usage = shutil.disk_usage(tmp_path)._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    code, _, err = export(tmp_path / "out", "--format", file_format)
    assert code == 2 and "has 1.00 MiB free" in err
    assert not names(tmp_path)


@pytest.mark.parametrize(("error", "code"), [(KeyboardInterrupt, 130), (OSError(28, "Full"), 1)])
def test_a_failure_leaves_nothing(export, tmp_path, monkeypatch, error, code):
    def write(*_):
        assert not (tmp_path / "out").exists()
        raise error

    monkeypatch.setattr(shards.Shards, "write", write)
    assert export(tmp_path / "out")[0] == code
    assert not names(tmp_path)


def test_what_a_killed_export_left_is_removed(export, tmp_path):
    (left := tmp_path / ".out.partial/new").mkdir(parents=True)
    (left / "stale").touch()
    assert export(tmp_path / "out")[0] == 0
    assert names(tmp_path) == ["out"] and "stale" not in names(tmp_path / "out")


def test_two_exports_cannot_share_an_output(export, tmp_path):
    with new_folder(tmp_path / "out") as folder:
        (folder / "first").touch()
        assert "Another export" in export(tmp_path / "out")[2]
    assert names(tmp_path / "out") == ["first"]
