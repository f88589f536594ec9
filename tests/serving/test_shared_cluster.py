"""The application on a cluster that it did not start: here, this process's."""

import pkgutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import yaml

from raysharded import InputError
from tests import support
from tests.serving import servers

ray, grpc = pytest.importorskip("ray"), pytest.importorskip("grpc")

CONFIG = yaml.safe_load((Path(__file__).parents[2] / "configs/serve-smollm2.yaml").read_text())

# The command as it runs on any other cluster.
JOIN = """
import sys
from raysharded.cli import main
from raysharded.cluster import embedded
embedded.is_embedded = lambda: False
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def client():
    from ray import serve

    from raysharded.cluster import embedded

    embedded.connect(None)
    client = servers.Client(support.free_port(), support.free_port())
    serve.start(
        http_options=CONFIG["http_options"] | {"port": client.port},
        grpc_options=CONFIG["grpc_options"] | {"port": client.grpc_port},
    )
    yield client
    serve.shutdown()


def new_tokens(client):
    from raysharded.v1 import inference_pb2, inference_pb2_grpc

    settings = {"max_tokens": 3, "ignore_eos": True}
    with grpc.insecure_channel(f"127.0.0.1:{client.grpc_port}") as channel:
        request = inference_pb2.GenerateRequest(prompt="a", sampling=settings)
        answer = inference_pb2_grpc.InferenceStub(channel).Generate(request)
    usage = client.call("/v1/completions", {"prompt": "a"} | settings).json["usage"]
    return usage["completion_tokens"], len(answer.token_ids)


def test_the_config_file_serves_and_is_not_displaced(tiny, client):
    from ray import serve
    from ray.serve.schema import ServeDeploySchema

    from raysharded.config import ServeOptions
    from raysharded.serving import runner

    [application] = ServeDeploySchema(**CONFIG).applications
    build_app = pkgutil.resolve_name(application.import_path)
    with pytest.raises(InputError, match="http_options"):
        build_app({"model": str(tiny), "port": 1})
    serve.run(build_app(application.args | {"model": str(tiny), "stages": "1"}), name="theirs")
    try:
        with pytest.raises(InputError, match="'theirs' is in the way"):
            runner.run(ServeOptions(model=tiny, address="local"))
        assert new_tokens(client) == (3, 3)
    finally:
        serve.delete("theirs")


def test_the_command_joins_a_running_serve_only_at_its_address(tiny, client):
    from ray import serve

    from raysharded.config import ServeOptions
    from raysharded.serving import listeners, runner

    for ports, theirs in (
        ({}, client.port),
        ({"port": client.port, "grpc_port": 1}, client.grpc_port),
    ):
        with pytest.raises(InputError, match=f"already runs on this cluster.*{theirs}"):
            runner.run(ServeOptions(model=tiny, address="local", **ports))

    flags = ["--model", tiny, "--quantize", "none", "--port", client.port]
    flags += ["--address", ray.get_runtime_context().gcs_address]
    command = [support.COMMAND[0], "-c", JOIN, "serve", *map(str, flags)]
    process = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        assert any(line.startswith("Serving") for line in process.stderr)
        assert new_tokens(client) == (3, 3)
        with ExitStack() as claims, pytest.raises(InputError, match="Another `raysharded serve`"):
            listeners.claim_cluster(claims)
    finally:
        process.terminate()
        _, errors = process.communicate(timeout=100)
    assert (process.returncode, errors.split()[0]) == (0, "Draining:")
    assert not serve.status().applications
