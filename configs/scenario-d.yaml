# LLaMA-30B in float16 over four GPUs, for GPTQ-for-LLaMa's token-by-token benchmark.
#   raysharded bench --config configs/scenario-d.yaml --tokens 2048 --check --memory
version: 1
model: shapes/llama-30b
random_weights: true
quantize: none
dtype: float16
gpu_memory: [18, 18, 18, 18]
max_context: 2048
