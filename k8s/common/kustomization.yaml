apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
namespace: raysharded
images:
  - name: raysharded
    newName: raysharded # Your own, where the nodes can pull it.
    newTag: 0.1.0
