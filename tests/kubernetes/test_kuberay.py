"""The overlay that installs KubeRay, on a stand-in for KubeRay's own kustomization."""

import json
import shutil
import subprocess

import yaml

from tests.kubernetes import manifests

ACCOUNT = {"kind": "ServiceAccount", "name": "operator"}
RBAC = "rbac.authorization.k8s.io"


def test_the_operator_lands_where_the_network_policies_expect_it(tmp_path):
    manifests.require("kubectl")
    binding = {"roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "operator"}}
    items = [
        {"apiVersion": "v1", "kind": "ServiceAccount"},
        {"apiVersion": "apps/v1", "kind": "Deployment"},
        {
            "apiVersion": f"{RBAC}/v1",
            "kind": "ClusterRoleBinding",
            "subjects": [ACCOUNT],
            **binding,
        },
    ]
    (theirs := tmp_path / "theirs").mkdir()
    named = (item | {"metadata": {"name": "operator"}} for item in items)
    (theirs / "items.yaml").write_text(yaml.safe_dump_all(named))
    (theirs / "kustomization.yaml").write_text("{namespace: default, resources: [items.yaml]}")
    ours = shutil.copytree(manifests.K8S / "kuberay", tmp_path / "ours")
    overlay = manifests.read("kuberay/kustomization.yaml")
    overlay["resources"] = ["../theirs" if "://" in each else each for each in overlay["resources"]]
    (ours / "kustomization.yaml").write_text(json.dumps(overlay))

    rendered = subprocess.check_output(["kubectl", "kustomize", ours], text=True)
    found = {item["kind"]: item for item in yaml.safe_load_all(rendered)}
    expected = {
        peer["namespaceSelector"]["matchLabels"]["kubernetes.io/metadata.name"]
        for name in manifests.KUSTOMIZATIONS
        for policy in manifests.render(name, "NetworkPolicy")
        for rule in policy["spec"]["ingress"]
        for peer in rule.get("from", ())
        if "namespaceSelector" in peer
    }
    assert expected == {
        found["Namespace"]["metadata"]["name"],
        found["ServiceAccount"]["metadata"]["namespace"],
        found["Deployment"]["metadata"]["namespace"],
        found["ClusterRoleBinding"]["subjects"][0]["namespace"],
    }
