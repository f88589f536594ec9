# The shape behind the figures in docs/performance.md:
#   raysharded bench --config configs/llama-3-8b.yaml
version: 1
model: shapes/llama-3-8b
random_weights: true
quantize: int4
group_size: 128
kv_memory: 4GiB
