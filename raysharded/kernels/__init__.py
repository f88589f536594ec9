"""The operations of a decoder layer, in plain PyTorch and in Triton."""
