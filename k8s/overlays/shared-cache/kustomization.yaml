# One cache that outlives the pods, so that a new worker downloads and compiles nothing again.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
  - volume.yaml
patches:
  - target:
      kind: RayService
    patch: |
      - op: replace
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/0
        value: {name: cache, persistentVolumeClaim: {claimName: raysharded-cache}}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/0
        value: {name: cache, persistentVolumeClaim: {claimName: raysharded-cache}}
