"""Fine-tune a LoRA adapter on an `Executor`'s stages: the data, the schedule and the output."""
