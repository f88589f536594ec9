"""What the manifests in k8s/ start, on this process's Ray cluster."""

import os
import shlex
from pathlib import Path

import pytest

from raysharded.config import KEY_VARIABLE
from tests import support
from tests.kubernetes import manifests
from tests.serving import servers
from tests.training.reference import random_rows, with_adapter, write_rows

ray, grpc = pytest.importorskip("ray"), pytest.importorskip("grpc")


@pytest.fixture(scope="module")
def address():
    from raysharded.cluster import embedded

    embedded.connect(None)
    return ray.get_runtime_context().gcs_address


@pytest.fixture
def client(tiny, address):
    """Of the RayService's application, deployed by the calls behind the API that KubeRay uses."""
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    client = servers.Client(support.free_port(), support.free_port())
    config = manifests.serve_config(manifests.read("base/rayservice.yaml"))
    config["http_options"] |= {"host": "127.0.0.1", "port": client.port}
    config["grpc_options"]["port"] = client.grpc_port
    [application] = config["applications"]
    application["args"] |= {"model": str(tiny), "num_gpus": 0, "stages": 2}
    # This cluster already runs, so its processes can be given the pod's variable only this way.
    application["runtime_env"] = {"env_vars": {KEY_VARIABLE: client.key}}
    schema = ServeDeploySchema(**config)
    serve.start(
        proxy_location=schema.proxy_location,
        http_options=schema.http_options.model_dump(),
        grpc_options=schema.grpc_options.model_dump(),
        logging_config=schema.logging_config,
    )

    def is_running():
        status = serve.status().applications[application["name"]]
        assert status.status != "DEPLOY_FAILED", status.message
        return status.status == "RUNNING" and client.call("/health").status == 200

    try:
        _get_global_client().deploy_apps(schema)
        support.wait_until(is_running, 200)
        yield client
    finally:
        serve.shutdown()


def test_the_rayservice_answers_both_protocols_with_the_key_alone(tiny, client):
    from raysharded.v1 import inference_pb2, inference_pb2_grpc

    with support.load_in_process(tiny, quantize="none") as model:
        [expected] = model.generate(["a"], support.greedy(6))
    settings = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    body = {"prompt": "a"} | settings
    assert client.call("/v1/completions", body).json["choices"][0]["text"] == expected.text
    assert client.call("/v1/completions", body, authorization="").status == 401

    with grpc.insecure_channel(f"127.0.0.1:{client.grpc_port}") as channel:
        generate = inference_pb2_grpc.InferenceStub(channel).Generate
        request = inference_pb2.GenerateRequest(prompt="a", sampling=settings)
        assert generate(request, metadata=client.metadata).token_ids == expected.token_ids
        with pytest.raises(grpc.RpcError) as refused:
            generate(request)
    assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_the_rayjob_leaves_an_adapter_on_its_volume(tiny, oracle, address, tmp_path):
    job = manifests.read("overlays/finetune/rayjob.yaml")
    mounts = manifests.container(manifests.groups(job)[0])["volumeMounts"]
    [volume] = [mount["mountPath"] for mount in mounts if mount["name"] == "data"]
    program, *words = shlex.split(job["spec"]["entrypoint"])
    assert program == "raysharded"

    def replace(flag, change):
        index = words.index(flag) + 1
        words[index] = change(words[index])
        return words[index]

    def mounted(path):
        return tmp_path / Path(path).relative_to(volume)

    replace("--model", lambda _: tiny)
    replace("--num-gpus", lambda _: 0)
    write_rows(replace("--dataset", mounted), random_rows(24))
    output = replace("--output", mounted)
    done = support.run_command(*words, env=os.environ | {"RAY_ADDRESS": address})
    assert (done.returncode, done.stdout) == (0, f"{output}\n"), done.stderr

    tuned, prompt = with_adapter(tiny, output), support.random_prompt(9)
    assert not support.oracle_logits(tuned, prompt).equal(support.oracle_logits(oracle, prompt))
    with support.load_in_process(tiny, adapter={"new": output}) as model:
        support.assert_matches(model, tuned, adapter="new")
