"""Fine-tune a LoRA adapter on the stages of a `Pipeline`: data, schedule and what is saved."""
