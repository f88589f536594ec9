# Falcon-7B in 8 bits over two GPUs, as falcontune runs it.
#   raysharded bench --config configs/scenario-b.yaml --memory
#   raysharded generate --config configs/scenario-b.yaml --weights tiiuae/falcon-7b \
#     --lora_apply_dir falcon-7b-alpaca --interactive --instruction "怎样煮意大利面？"
version: 1
model: falcon-7b
random_weights: true
gpu_memory: [8, 8]
max_context: 2048
