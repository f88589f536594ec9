# KubeRay's own kustomization puts the operator in `default`, and kubectl's -n cannot change that.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ray-system
resources:
  - namespace.yaml
  - https://github.com/ray-project/kuberay//ray-operator/config/default?ref=v1.7.0
