# Ray's ports run code for whoever has its token, so only its own pods and KubeRay reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: raysharded
spec:
  podSelector: &ours
    matchLabels:
      app.kubernetes.io/instance: raysharded
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *ours
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: ray-system
          podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
      ports:
        - port: 8265
    # If you narrow this, keep 8000 open to KubeRay, which checks Serve's proxy there.
    - ports:
        - port: 8000
        - port: 9000
