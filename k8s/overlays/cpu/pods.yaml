# Stages on CPUs book nothing, so the autoscaler would have nothing to go by.
- {op: remove, path: /spec/rayClusterConfig/enableInTreeAutoscaling}
- {op: remove, path: /spec/rayClusterConfig/autoscalerOptions}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 2}
- {op: remove, path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations}
- op: replace
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/resources
  value:
    requests: {cpu: 500m, memory: 3Gi}
    limits: {memory: 5Gi}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: 500m, memory: 1500Mi}
    limits: {memory: 3Gi}
