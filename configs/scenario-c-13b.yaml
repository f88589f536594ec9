# LLaMA-13B in GPTQ with text-generation-webui's `--gpu-memory 5 5`. The context is what fits.
#   raysharded bench --config configs/scenario-c-13b.yaml --memory     # and with --groupsize 128
#   raysharded generate --config configs/scenario-c-13b.yaml --weights llama-13b-4bit.pt --prompt Hello
version: 1
model: llama-13b-4bit
random_weights: true
gpu_memory: [5, 5]
