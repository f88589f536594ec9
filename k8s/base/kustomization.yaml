apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rayservice.yaml
  - services.yaml
  - networkpolicy.yaml
components:
  - ../common
