# The application under Ray Serve's own commands:
#   serve run configs/serve-smollm2.yaml
#   serve deploy configs/serve-smollm2.yaml
# To serve other machines, change the host and set RAYSHARDED_API_KEY where Ray starts.
http_options:
  host: 127.0.0.1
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
      quantize: nf4
      stages: 2
