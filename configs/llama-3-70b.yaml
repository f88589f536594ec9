# A capacity trial: a 70B model over two 24 GiB GPUs.
#   raysharded plan --config configs/llama-3-70b.yaml
version: 1
model: shapes/llama-3-70b
random_weights: true
quantize: int4
gpu_memory: [23, 23]
