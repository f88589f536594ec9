# KubeRay's own raysharded-serve-svc also selects the workers, where nothing answers.
apiVersion: v1
kind: Service
metadata:
  name: raysharded-http
spec:
  selector:
    app.kubernetes.io/instance: raysharded
    ray.io/node-type: head
    ray.io/serve: "true" # KubeRay sets it while Serve's proxy is healthy.
  ports:
    - {name: http, port: 8000, targetPort: serve, appProtocol: http}
---
apiVersion: v1
kind: Service
metadata:
  name: raysharded-grpc
spec:
  selector:
    app.kubernetes.io/instance: raysharded
    ray.io/node-type: head
    ray.io/serve: "true"
  ports:
    - {name: grpc, port: 9000, targetPort: serve-grpc, appProtocol: kubernetes.io/h2c}
