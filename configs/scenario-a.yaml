# LLaMA-65B in llmtune's early GPTQ format, without groups, over two 32 GiB GPUs.
#   raysharded bench --config configs/scenario-a.yaml --memory
#   raysharded generate --config configs/scenario-a.yaml --weights llama-65b-4bit.pt --prompt Hello
version: 1
model: llama-65b-4bit
random_weights: true
gpu_memory: [32, 32]
max_context: 2048
