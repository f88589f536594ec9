"""Compare a model with its adapters on a dataset, through the serving engine."""
