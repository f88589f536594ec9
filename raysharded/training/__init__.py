"""Fine-tune a LoRA adapter on the stages of a `Executor`: data, schedule and what is saved."""
