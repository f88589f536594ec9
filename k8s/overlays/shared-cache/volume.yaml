apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: raysharded-cache
  namespace: raysharded
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
