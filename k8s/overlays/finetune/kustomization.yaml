# Fine-tuning on a Ray cluster of its own, which ends with the run.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rayjob.yaml
  - volume.yaml
  - networkpolicy.yaml
components:
  - ../../common
