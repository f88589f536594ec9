import pytest

from tests import scripted, support
from tests.serving import servers


@pytest.fixture(scope="package")
def root(tiny, tmp_path_factory):
    """A folder with the adapters `one` and `two`."""
    folder = tmp_path_factory.mktemp("adapters")
    support.save_adapter(tiny, folder / "one")
    support.save_adapter(tiny, folder / "two", r=8, target_modules="all-linear")
    return folder


@pytest.fixture(scope="package")
def server(tiny, root):
    settings = {"adapter": {"tuned": root / "one"}, "adapter_root": root, "max_adapters": 2}
    with servers.in_process(tiny, **settings) as client:
        yield client


@pytest.fixture(scope="package")
def thinker(tmp_path_factory):
    """Serves a model with `<think>` and Hermes calls."""
    folder = scripted.save_model(tmp_path_factory.mktemp("thinker"))
    with servers.in_process(folder, stages=1) as client:
        yield client


@pytest.fixture
def replies(thinker, monkeypatch):
    return scripted.Script(monkeypatch, thinker.runtime.tokenizer)
