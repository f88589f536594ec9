"""The operations of a decoder layer, in plain PyTorch, in Triton and, for CPUs, in C."""
