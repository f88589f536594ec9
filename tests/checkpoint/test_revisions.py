"""Which commit of a hub repository is used, and which of its files."""

import shutil

import huggingface_hub
import pytest

from raysharded import InputError
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.locate import Locator
from raysharded.config import LoadOptions
from tests.checkpoint.mock_hub import MockHub

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def hub(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "hub/them/model")
    with MockHub(tmp_path / "hub") as hub, hub.client(tmp_path / "cache"):
        yield hub


def opened(locate=None, **options):
    return Checkpoint(LoadOptions(model="them/model", **options), locate=locate)


def test_replicas_take_one_commit_while_main_moves(hub):
    notes = {}
    first = opened(Locator(notes.setdefault))
    hub.commit, hub.requests[:] = SECOND, []
    second = opened(Locator(notes.setdefault), weights="them/model", tokenizer="them/model")
    second.open_weights()
    assert first.source.revision == second.source.revision == second.files.source.revision == FIRST
    assert {request.revision for request in hub.weight_requests()} == {FIRST}
    assert opened().source.revision == SECOND


def test_revision_names_the_commit(hub, tiny):
    checkpoint = opened(revision=SECOND)
    checkpoint.open_weights()
    assert {request.revision for request in hub.requests} == {SECOND}
    with pytest.raises(InputError, match="--revision is for a model on the hub"):
        Checkpoint(LoadOptions(model=tiny, revision="main"))


def test_named_templates_are_fetched(tiny, tmp_path, monkeypatch):
    def download(name, allow_patterns, **_):
        listed = ["config.json", "tokenizer.json", "additional_chat_templates/tool_use.jinja"]
        for file in huggingface_hub.utils.filter_repo_objects(
            listed, allow_patterns=allow_patterns
        ):
            (tmp_path / file).parent.mkdir(exist_ok=True)
            shutil.copy(tiny / ("chat_template.jinja" if "/" in file else file), tmp_path / file)
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert list(opened().prompts(16).format.chat_templates) == ["tool_use"]
