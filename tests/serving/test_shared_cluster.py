"""The application on a cluster that it did not start: here, this process's."""

import json
import subprocess
import urllib.request

import psutil
import pytest

from raysharded import InputError
from tests import support

ray = pytest.importorskip("ray")

# The command as it runs on any other cluster.
JOIN = """
import sys
from raysharded.cli import main
from raysharded.cluster import embedded
embedded.is_embedded = lambda: False
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def port():
    from ray import serve

    from raysharded.cluster import embedded

    embedded.connect(None)
    serve.start(http_options={"host": "127.0.0.1", "port": (port := support.free_port())})
    yield port
    serve.shutdown()


def join(model, port):
    flags = ["--model", model, "--quantize", "none", "--port", port]
    address = ray.get_runtime_context().gcs_address
    command = [support.COMMAND[0], "-c", JOIN, "serve", "--address", address, *map(str, flags)]
    return psutil.Popen(command, stderr=subprocess.PIPE, text=True)


def new_tokens(port):
    body = b'{"prompt": "a", "max_tokens": 3, "ignore_eos": true}'
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/v1/completions", body, timeout=60) as response:
        return json.load(response)["usage"]["completion_tokens"]


def test_build_app_serves_and_is_not_displaced(tiny, port):
    from ray import serve

    from raysharded.serving import build_app

    with pytest.raises(InputError, match="http_options"):
        build_app({"model": str(tiny), "port": 1})
    serve.run(build_app({"model": str(tiny), "quantize": "none", "stages": "2"}), name="theirs")
    try:
        assert "'theirs' is in the way" in join(tiny, port).communicate(timeout=100)[1]
        assert new_tokens(port) == 3
    finally:
        serve.delete("theirs")


def test_the_command_joins_a_running_serve_only_at_its_address(tiny, port):
    from ray import serve

    assert (
        f"already runs on this cluster at 127.0.0.1:{port}"
        in join(tiny, 1).communicate(timeout=100)[1]
    )
    process = join(tiny, port)
    try:
        assert any(line.startswith("Serving") for line in process.stderr)
        assert new_tokens(port) == 3
    finally:
        process.terminate()
        process.communicate(timeout=100)
    assert not serve.status().applications
