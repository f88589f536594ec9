# For `kubectl cp` to and from the volume. In no kustomization: while this pod runs, the job's head
# can mount the volume only on the same node.
apiVersion: v1
kind: Pod
metadata:
  name: files
  namespace: raysharded
spec:
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 1
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    seccompProfile:
      type: RuntimeDefault
  containers:
    - name: files
      image: busybox:1.37
      command: [sleep, "86400"]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      volumeMounts:
        - {name: data, mountPath: /data}
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: finetune-data}
