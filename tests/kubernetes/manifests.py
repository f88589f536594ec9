"""The files in k8s/, and the pods that KubeRay makes of them."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
K8S = ROOT / "k8s"
KUSTOMIZATIONS = sorted(
    str(path.parent.relative_to(K8S))
    for path in K8S.rglob("kustomization.yaml")
    if yaml.safe_load(path.read_text())["kind"] == "Kustomization" and path.parent.name != "kuberay"
)
"""Those of raysharded itself."""


def read(name):
    return yaml.safe_load((K8S / name).read_text())


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"not installed: {', '.join(missing)}")


@cache
def _kustomize(name):
    require("kubectl")
    return subprocess.check_output(["kubectl", "kustomize", K8S / name], text=True)


def render(name, *kinds):
    return [
        item for item in yaml.safe_load_all(_kustomize(name)) if not kinds or item["kind"] in kinds
    ]


def workload(name):
    [found] = render(name, "RayService", "RayJob")
    return found


def cluster(workload):
    return workload["spec"].get("rayClusterConfig") or workload["spec"]["rayClusterSpec"]


def groups(workload):
    """The head's first."""
    return [cluster(workload)["headGroupSpec"], *cluster(workload)["workerGroupSpecs"]]


def container(group):
    return group["template"]["spec"]["containers"][0]


def environment(group):
    return {entry["name"]: entry for entry in container(group)["env"]}


def serve_config(workload):
    return yaml.safe_load(workload["spec"]["serveConfigV2"])


def pods(workload):
    """One of each role, with the labels and the sidecar that KubeRay 1.7 adds."""
    head, *workers = (group["template"] for group in groups(workload))
    if cluster(workload).get("enableInTreeAutoscaling"):
        context = cluster(workload).get("autoscalerOptions", {}).get("securityContext")
        sidecar = {"name": "autoscaler", "image": "any", "securityContext": context}
        head = head | {
            "spec": head["spec"] | {"containers": [*head["spec"]["containers"], sidecar]}
        }
    serving = {"ray.io/serve": "true"} if workload["kind"] == "RayService" else {}
    roles = [("head", head, serving | {"ray.io/node-type": "head"})]
    for index, worker in enumerate(workers):
        roles.append((f"worker-{index}", worker, serving | {"ray.io/node-type": "worker"}))
    if workload["kind"] == "RayJob":
        roles.append(("submitter", workload["spec"]["submitterPodTemplate"], {}))
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": name,
                "namespace": workload["metadata"]["namespace"],
                "labels": template["metadata"]["labels"] | labels,
            },
            "spec": template["spec"],
        }
        for name, template, labels in roles
    ]
