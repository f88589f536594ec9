import gc
import logging
import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    # Threads that spin for a core which the other worker has make a stage ten times slower.
    torch.set_num_threads(1)
    os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # bitsandbytes would compile for half a minute.
os.environ.pop("RAY_ADDRESS", None)
# Servers get homes of their own, but need not compile the C kernels again.
os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
gc.set_threshold(50_000)  # As in the command.
os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # As in a stage's process.

pytest.register_assert_rewrite("tests.support", "tests.serving.servers", "tests.training.reference")

from tests import support  # noqa: E402

collect_ignore = ["nodes"]  # test_nodes.py runs them in an enclosure.


def pytest_xdist_auto_num_workers():
    """Ray's tests mostly wait, so the others run beside them. On a GPU, tests measure memory."""
    return 0 if torch.cuda.is_available() else 2


def group_of(item):
    """One worker runs a group's tests, in order. A worker that is free takes the next group."""
    folder = item.path.parent.name
    if folder in ("cluster", "serving"):  # They share a Ray cluster.
        return "ray"
    if folder == "apis":  # They share servers.
        return folder
    return f"{folder}.{item.path.stem}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if "PYTEST_XDIST_WORKER" in os.environ:
        # The long groups come first, so that the workers finish together.
        ranks = {"ray": 0, "tests.test_nodes": 1}
        items.sort(key=lambda item: ranks.get(group_of(item), len(ranks)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk all imported modules.


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton's bindings report leaks at exit.


@pytest.fixture
def logged(caplog, monkeypatch):
    """Running a command in this process stops the log from reaching pytest."""
    monkeypatch.setattr(logging.getLogger("raysharded"), "propagate", True)
    return caplog


@pytest.fixture
def script(monkeypatch):
    """Make each answer in this process consist of these tokens, over and over."""

    def install(*tokens):
        ids = [support.VOCABULARY.get(token, token) for token in tokens]
        monkeypatch.setattr(
            "raysharded.engine.request.Generation.forced_tokens",
            lambda request, positions: {
                position: ids[(position - request.prompt_length) % len(ids)]
                for position in positions
            },
        )
        return ids

    return install


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a random five-layer Llama with a byte-fallback tokenizer."""
    return support.save_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def oracle(tiny):
    return support.load_oracle(tiny)


@pytest.fixture(scope="session")
def smollm():
    from raysharded.checkpoint.locate import locate
    from raysharded.errors import InputError

    try:
        locate(support.SMOLLM).fetch("model.safetensors")
    except InputError as error:
        pytest.skip(str(error))
    return support.SMOLLM
