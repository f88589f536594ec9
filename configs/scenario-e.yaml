# Mistral-7B in AWQ over two 5 GiB GPUs, with room for a 16,384-token prompt and 512 more.
#   raysharded bench --config configs/scenario-e.yaml --memory
version: 1
model: shapes/mistral-7b-awq
random_weights: true
gpu_memory: [5, 5]
max_context: 16896
