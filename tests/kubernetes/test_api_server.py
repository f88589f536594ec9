"""The manifests before a real API server. It has no nodes and no operator, so nothing runs."""

import json
import os
import secrets
import ssl
import subprocess
from contextlib import ExitStack
from pathlib import Path
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import pytest

from tests import support
from tests.kubernetes import manifests

SCHEMAS = Path(
    os.environ.get("RAYSHARDED_KUBERAY_SCHEMAS", manifests.ROOT.parent / "shared/kuberay-schemas")
)
"""`rayservice-v1.json` and `rayjob-v1.json`: the `openAPIV3Schema` of KubeRay 1.7's CRDs."""
DRY_RUN = ("apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-o=name")


def definition(kind):
    name = kind.lower()
    schema = json.loads((SCHEMAS / f"{name}-v1.json").read_text())
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{name}s.ray.io"},
        "spec": {
            "group": "ray.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{name}s"},
            "versions": [version],
        },
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The flags with which kubectl reaches it."""
    manifests.require("etcd", "kube-apiserver", "kubectl", "openssl")
    if not SCHEMAS.is_dir():
        pytest.skip(f"KubeRay's schemas are not in {SCHEMAS}")
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    store, peer = (f"http://127.0.0.1:{support.free_port()}" for _ in range(2))
    port, certificate = support.free_port(), folder / "apiserver.crt"
    (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
    (folder / "kubeconfig").touch()
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    commands = {
        "etcd": {
            "listen-client-urls": store,
            "advertise-client-urls": store,
            "listen-peer-urls": peer,
        },
        "kube-apiserver": {
            "etcd-servers": store,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",  # It refuses a loopback address.
            "secure-port": port,
            "cert-dir": folder,
            "token-auth-file": "tokens",
            "authorization-mode": "RBAC",
            "service-account-issuer": "test",
            "service-account-key-file": "key",
            "service-account-signing-key-file": "key",
            "service-cluster-ip-range": "10.0.0.0/24",
            "disable-admission-plugins": "ServiceAccount",  # No controller makes the default one.
        },
    }

    def is_ready():
        assert all(process.poll() is None for process in started), (folder / "log").read_text()
        request = Request(f"https://127.0.0.1:{port}/readyz")
        request.add_header("Authorization", f"Bearer {token}")
        try:
            trust = HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
            with build_opener(ProxyHandler({}), trust).open(request, timeout=5):
                return True
        except OSError:
            return False

    with ExitStack() as stack:
        log, started = stack.enter_context((folder / "log").open("w")), []
        for program, flags in commands.items():
            line = [program, *(f"--{name}={value}" for name, value in flags.items())]
            process = subprocess.Popen(line, cwd=folder, stdout=log, stderr=log)
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        support.wait_until(is_ready, 120)
        yield [
            f"--kubeconfig={folder / 'kubeconfig'}",
            f"--cache-dir={folder / 'cache'}",
            f"--server=https://127.0.0.1:{port}",
            f"--certificate-authority={certificate}",
            f"--token={token}",
        ]


@pytest.fixture(scope="module")
def kubectl(server):
    def run(*arguments, items=()):
        # Not as a List, which kubectl would validate by itself.
        text = "\n".join(map(json.dumps, items))
        line = ["kubectl", *server, *arguments, *(["-f", "-"] if items else [])]
        return subprocess.run(line, input=text, capture_output=True, text=True, timeout=120)

    definitions = [definition("RayService"), definition("RayJob")]
    done = run("create", items=[*definitions, manifests.read("namespace.yaml")])
    assert done.returncode == 0, done.stderr
    # `kubectl wait` fails on a definition that has no conditions yet.
    support.wait_until(lambda: run("get", "rayservices,rayjobs").returncode == 0)
    return run


def assert_accepted(kubectl, items):
    done = kubectl(*DRY_RUN, items=items)
    assert (done.returncode, len(done.stdout.split())) == (0, len(items)), done.stderr


@pytest.mark.parametrize("name", manifests.KUSTOMIZATIONS)
def test_it_accepts_the_manifests_and_their_pods(kubectl, name):
    """Only as a pod is a template checked for its mounts and against the security standard."""
    assert_accepted(kubectl, manifests.render(name) + manifests.pods(manifests.workload(name)))


def test_it_accepts_the_files_that_are_applied_alone(kubectl):
    names = ("overlays/finetune/volume.yaml", "overlays/finetune/files.yaml")
    assert_accepted(kubectl, [manifests.read(name) for name in names])


@pytest.mark.parametrize("name", ["base", "overlays/finetune"])
def test_it_rejects_a_misspelt_field(kubectl, name):
    workload = manifests.workload(name)
    container = manifests.container(manifests.groups(workload)[1])
    container["volumeMount"] = container.pop("volumeMounts")
    done = kubectl(*DRY_RUN, items=[workload])
    assert done.returncode == 1
    assert "Error from server" in done.stderr
    assert "unknown field" in done.stderr
    assert 'workerGroupSpecs[0].template.spec.containers[0].volumeMount"' in done.stderr


def test_the_namespace_rejects_a_pod_that_may_be_root(kubectl):
    head = manifests.pods(manifests.workload("base"))[0]
    del head["spec"]["securityContext"]["runAsNonRoot"]
    done = kubectl(*DRY_RUN, items=[head])
    assert done.returncode == 1
    assert "violates PodSecurity" in done.stderr
