# A small model on two CPU workers, to try it on kind.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - path: model.yaml
  - path: pods.yaml
    target:
      kind: RayService
