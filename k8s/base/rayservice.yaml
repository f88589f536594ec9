apiVersion: ray.io/v1
kind: RayService
metadata:
  name: raysharded
spec:
  upgradeStrategy:
    type: None # The default starts a second cluster beside the first, with as many GPUs again.
  serveConfigV2: |
    proxy_location: HeadOnly
    http_options:
      host: 0.0.0.0
      port: 8000
    grpc_options:
      port: 9000
      grpc_servicer_functions:
        - raysharded.v1.servicer.add_to_server
      enable_reflection: false
    logging_config:
      enable_access_log: false
    applications:
      - name: raysharded
        import_path: raysharded.serving:build_app
        args:
          model: Qwen/Qwen2.5-32B-Instruct-AWQ
          num_gpus: 2
          # Long enough for a new node to start and pull the image.
          placement_timeout: 1800
        deployments:
          - name: raysharded
            # On the head, so that requests outlive a worker.
            ray_actor_options:
              num_cpus: 0
              resources:
                "node:__internal_head__": 0.001
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
      secretName: ray-token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # Keeps stages off the head.
        object-store-memory: &object-store "2000000000"
      template:
        metadata: &metadata
          labels:
            app.kubernetes.io/instance: raysharded
        spec:
          securityContext: &non-root
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
            - name: ray
              image: raysharded
              securityContext: *unprivileged
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: serve-grpc, containerPort: 9000}
              env: &env
                # Workers need the keys too: they are read where Serve builds the application.
                - name: RAYSHARDED_API_KEY
                  valueFrom:
                    secretKeyRef: {name: api-key, key: key}
                - name: RAYSHARDED_ADMIN_KEY
                  valueFrom:
                    secretKeyRef: {name: admin-key, key: key, optional: true}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hub-token, key: token, optional: true}
                - {name: HF_HOME, value: /cache/huggingface}
                - {name: TRITON_CACHE_DIR, value: /cache/triton}
                # Serve would take 2 GiB from a client before the key is checked.
                - {name: RAY_SERVE_GRPC_MAX_MESSAGE_SIZE, value: "33554432"}
              resources:
                requests: {cpu: 2, memory: 8Gi}
                limits: {memory: 8Gi}
              # Ray's health, not the model's: KubeRay deploys the model once the head is ready.
              readinessProbe: &ready
                httpGet: &health {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 6
              livenessProbe: &alive
                httpGet: *health
                initialDelaySeconds: 60
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              volumeMounts: &mounts
                - {name: cache, mountPath: /cache}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes: &volumes
            - name: cache
              emptyDir: {}
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 3Gi}
    workerGroupSpecs:
      - groupName: stages
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams:
          object-store-memory: *object-store
        template:
          metadata: *metadata
          spec:
            automountServiceAccountToken: false
            securityContext: *non-root
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: raysharded
                securityContext: *unprivileged
                env: *env
                resources:
                  requests: {cpu: 3, memory: 12Gi}
                  limits: {memory: 12Gi, nvidia.com/gpu: 1}
                # KubeRay's default asks a Serve proxy, which a worker with only stages never has.
                readinessProbe: *ready
                livenessProbe: *alive
                volumeMounts: *mounts
            volumes: *volumes
