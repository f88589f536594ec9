"""What an API server accepts, and a cluster would get wrong all the same."""

import re
import shlex
from importlib.metadata import version

import pytest

from raysharded.config import KEY_VARIABLE, KEY_VARIABLES, ServeOptions
from raysharded.serving.admission import MAX_BODY_BYTES
from tests.kubernetes import manifests
from tests.kubernetes.manifests import container, environment, groups, serve_config

SERVING = [name for name in manifests.KUSTOMIZATIONS if name != "overlays/finetune"]
everywhere = pytest.mark.parametrize("name", manifests.KUSTOMIZATIONS)
when_serving = pytest.mark.parametrize("name", SERVING)

OPERATOR = "ray-system", {"app.kubernetes.io/component": "kuberay-operator"}
RAY_PORTS = {6379, 8080, 8265, 10001, 10002, 52365}


def selects(selector, labels):
    return selector.items() <= labels.items()


def open_ports(policy, namespace, labels, ports):
    """Those of `ports` that the policy lets such a pod reach."""

    def is_from(peer):
        own = {"matchLabels": {"kubernetes.io/metadata.name": policy["metadata"]["namespace"]}}
        spaces = peer.get("namespaceSelector", own).get("matchLabels", {})
        return selects(spaces, {"kubernetes.io/metadata.name": namespace}) and selects(
            peer.get("podSelector", {}).get("matchLabels", {}), labels
        )

    found = set()
    for rule in policy["spec"]["ingress"]:
        if not rule.get("from") or any(map(is_from, rule["from"])):
            found |= {entry["port"] for entry in rule.get("ports", ())} or ports
    return found


@when_serving
def test_workers_are_ready_without_a_proxy_and_get_no_requests(name):
    workload = manifests.workload(name)
    # Left out, the probe is KubeRay's, which also asks Serve's proxy. 52365 is Ray's agent.
    for group in groups(workload):
        assert container(group)["readinessProbe"]["httpGet"] == {
            "path": "/api/healthz",
            "port": 52365,
        }
    ports = {
        port["name"]: port["containerPort"] for port in container(groups(workload)[0])["ports"]
    }
    reached = set()
    for service in manifests.render(name, "Service"):
        selected = [
            pod["metadata"]["name"]
            for pod in manifests.pods(workload)
            if selects(service["spec"]["selector"], pod["metadata"]["labels"])
        ]
        assert selected == ["head"]
        reached |= {ports[port["targetPort"]] for port in service["spec"]["ports"]}
    config = serve_config(workload)
    assert reached == {config["http_options"]["port"], config["grpc_options"]["port"]}
    assert config["http_options"]["host"] == "0.0.0.0"


@everywhere
def test_only_its_own_pods_and_the_operator_reach_rays_ports(name):
    workload, [policy] = manifests.workload(name), manifests.render(name, "NetworkPolicy")
    public = {8000, 9000} if name in SERVING else set()
    namespace, ports = workload["metadata"]["namespace"], RAY_PORTS | public
    for pod in manifests.pods(workload):
        labels = pod["metadata"]["labels"]
        assert selects(policy["spec"]["podSelector"]["matchLabels"], labels)
        assert open_ports(policy, namespace, labels, ports) == ports
        assert open_ports(policy, "elsewhere", labels, ports) == public
    assert open_ports(policy, *OPERATOR, ports) == public | {8265}
    assert open_ports(policy, namespace, OPERATOR[1], ports) == public
    assert open_ports(policy, OPERATOR[0], {}, ports) == public


@everywhere
def test_the_secrets_are_those_that_the_manual_creates(name):
    manual = (manifests.ROOT / "docs/kubernetes.md").read_text()
    created = set(re.findall(r"create secret generic (\S+) --from-literal=(\w+)=", manual))
    workload = manifests.workload(name)
    authentication = manifests.cluster(workload)["authOptions"]
    assert authentication["mode"] == "token"
    assert (authentication["secretName"], "auth_token") in created
    for group in groups(workload):
        for variable in ["HF_TOKEN", *KEY_VARIABLES.values()] if name in SERVING else ["HF_TOKEN"]:
            source = environment(group)[variable]["valueFrom"]["secretKeyRef"]
            assert (source["name"], source["key"]) in created
            # Without its key the server would start, open to all.
            assert source.get("optional", False) == (variable != KEY_VARIABLE)
    assert not manifests.render(name, "Secret")


@everywhere
def test_the_pods_have_what_the_model_asks_for(name):
    workload = manifests.workload(name)
    if name in SERVING:
        wanted = ServeOptions(**serve_config(workload)["applications"][0]["args"]).num_gpus
    else:
        words = shlex.split(workload["spec"]["entrypoint"])
        wanted = int(words[words.index("--num-gpus") + 1])
    head, workers = groups(workload)
    gpus = container(workers)["resources"]["limits"].get("nvidia.com/gpu", 0)
    assert gpus * workers["minReplicas"] == wanted
    assert head["rayStartParams"]["num-cpus"] == "0"

    claims = {
        claim["metadata"]["name"] for claim in manifests.render(name, "PersistentVolumeClaim")
    }
    for group in (head, workers):
        volumes = {volume["name"]: volume for volume in group["template"]["spec"]["volumes"]}
        mounts = {
            mount["mountPath"]: volumes[mount["name"]] for mount in container(group)["volumeMounts"]
        }
        shared = int(mounts["/dev/shm"]["emptyDir"]["sizeLimit"].removesuffix("Gi")) * 2**30
        assert int(group["rayStartParams"]["object-store-memory"]) < shared
        assert environment(group)["HF_HOME"]["value"].rpartition("/")[0] in mounts
        for volume in volumes.values():
            assert "emptyDir" in volume or volume["persistentVolumeClaim"]["claimName"] in claims


@everywhere
def test_the_versions_are_the_installed_ones(name):
    workload = manifests.workload(name)
    images = {pod["spec"]["containers"][0]["image"] for pod in manifests.pods(workload)}
    assert images == {f"raysharded:{version('raysharded')}"}
    assert manifests.cluster(workload)["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]


def test_the_cpu_overlay_changes_only_the_arguments_of_the_application():
    base, cpu = (
        serve_config(manifests.read(name))
        for name in ("base/rayservice.yaml", "overlays/cpu/model.yaml")
    )
    assert base["applications"][0].pop("args") != cpu["applications"][0].pop("args")
    assert base == cpu


def test_grpc_messages_are_as_limited_as_under_the_command():
    head = groups(manifests.read("base/rayservice.yaml"))[0]
    limit = environment(head)["RAY_SERVE_GRPC_MAX_MESSAGE_SIZE"]["value"]
    assert int(limit) == 2 * MAX_BODY_BYTES
