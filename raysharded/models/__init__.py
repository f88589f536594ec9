"""A file for each model family, and `transformers` for every decoder that has none."""
