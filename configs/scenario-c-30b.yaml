# LLaMA-30B in GPTQ with text-generation-webui's `--gpu-memory 10 10`. The context is what fits.
#   raysharded bench --config configs/scenario-c-30b.yaml --memory     # and with --groupsize 128
#   raysharded generate --config configs/scenario-c-30b.yaml --weights llama-30b-4bit.pt --prompt Hello
version: 1
model: llama-30b-4bit
random_weights: true
gpu_memory: [10, 10]
