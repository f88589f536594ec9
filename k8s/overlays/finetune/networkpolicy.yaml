# Ray's ports run code for whoever has its token, so only its own pods and KubeRay reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: finetune
spec:
  podSelector: &ours
    matchLabels:
      app.kubernetes.io/instance: finetune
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
