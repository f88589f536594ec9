"""Sources of draft tokens for speculative decoding. They run on the last stage."""
