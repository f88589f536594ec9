import pytest

from raysharded.cli import main
from raysharded.launch import Launcher
from raysharded.runtime import Runtime


@pytest.fixture
def run(capsys, monkeypatch):
    """Run a command in this process. Stages, if it gets that far, run here too."""
    start = Launcher.start
    monkeypatch.setattr(Launcher, "start", lambda launcher, *_, **__: start(launcher, True))
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        capsys.readouterr()
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.fixture
def requests(monkeypatch):
    """The text, sampling and adapter of every request that the command makes."""
    seen, starter = [], Runtime.starter

    def record(runtime, prompt, sampling, adapter, **settings):
        seen.append((runtime.tokenizer.decode(prompt), sampling, adapter))
        return starter(runtime, prompt, sampling, adapter, **settings)

    monkeypatch.setattr(Runtime, "starter", record)
    return seen
