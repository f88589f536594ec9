# To kustomize the Serve config is one string, so it is repeated whole. Only `args` differ.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: raysharded
spec:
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
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          num_gpus: 0
          stages: 2
          kv_memory: 0.25
          placement_timeout: 1800
        deployments:
          - name: raysharded
            ray_actor_options:
              num_cpus: 0
              resources:
                "node:__internal_head__": 0.001
