import logging

from raysharded.checkpoint import download_log
from raysharded.checkpoint.locate import locate
from tests.checkpoint.mock_hub import MockHub


def test_a_download_without_a_terminal_logs_its_progress(tmp_path, monkeypatch, logged):
    (repository := tmp_path / "hub/owner/name").mkdir(parents=True)
    (repository / "config.json").write_text("{}")
    (repository / "model.safetensors").write_bytes(bytes(2048))
    monkeypatch.setattr(download_log, "LINE_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: False)
    logged.set_level(logging.INFO, "raysharded")
    with MockHub(tmp_path / "hub") as hub, hub.client(tmp_path / "cache"):
        locate("owner/name").fetch("model.safetensors")
    assert "Downloading model.safetensors: 2.0 KiB of 2.0 KiB." in logged.messages
