apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: finetune
spec:
  entrypoint: >-
    raysharded finetune --model Qwen/Qwen2.5-32B-Instruct-AWQ --num-gpus 2 --placement-timeout 1800
    --dataset /data/train.jsonl --output /data/adapter --resume
  backoffLimit: 2 # Each retry gets a new cluster, and resumes from the last checkpoint.
  shutdownAfterJobFinishes: true
  # KubeRay's default submitter has neither the label nor the security context.
  submitterPodTemplate:
    metadata: &metadata
      labels:
        app.kubernetes.io/instance: finetune
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &non-root
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: submitter
          image: raysharded
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
  # Under a RayJob, KubeRay's default probes ask only for Ray's health, so they are kept.
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
      secretName: ray-token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # Keeps stages off the head.
        object-store-memory: &object-store "2000000000"
      template:
        metadata: *metadata
        spec:
          automountServiceAccountToken: false
          securityContext: *non-root
          containers:
            - name: ray
              image: raysharded
              securityContext: *unprivileged
              env: &env
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hub-token, key: token, optional: true}
                - {name: HF_HOME, value: /cache/huggingface}
                - {name: TRITON_CACHE_DIR, value: /cache/triton}
              resources:
                requests: {cpu: 2, memory: 12Gi}
                limits: {memory: 12Gi}
              volumeMounts:
                - &cache-mount {name: cache, mountPath: /cache}
                - &shared-memory-mount {name: shared-memory, mountPath: /dev/shm}
                # Ray runs the entry point on the head, and only that reads and writes here.
                - {name: data, mountPath: /data}
          volumes:
            - &cache
              name: cache
              emptyDir: {}
            - &shared-memory
              name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 3Gi}
            - name: data
              persistentVolumeClaim: {claimName: finetune-data}
    workerGroupSpecs:
      - groupName: stages
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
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
                volumeMounts: [*cache-mount, *shared-memory-mount]
            volumes: [*cache, *shared-memory]
