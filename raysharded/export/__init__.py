"""Take an adapter elsewhere: merged into its model, or as a GGUF adapter."""
