apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: finetune-data
  namespace: raysharded
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
