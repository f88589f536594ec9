# In no kustomization, so that `kubectl delete -k` leaves the secrets alone.
apiVersion: v1
kind: Namespace
metadata:
  name: raysharded
  labels:
    pod-security.kubernetes.io/enforce: restricted
