# A small chat model that runs anywhere:
#   raysharded serve --config configs/smollm2.yaml
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
quantize: nf4
stages: 2
