"""Run any other decoder on transformers' own layers, with our weights, kernels and cache.

`trace` runs the model once on placeholder weights, to learn its `Structure`. `model` is the
`StageModel` that follows from that. `probe` holds that model to transformers' whole forward pass,
and so finds where it can be cut and which cache it can use.
"""
