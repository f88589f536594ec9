"""Write a checkpoint of a real shape with random values, to measure loading.

    python -m tests.checkpoint.make_large llama-7b-4bit early llama-7b-4bit.pt

With `--one-layer`, all layers of a .pt file share their storage: it is small, but loads in full.
"""

import argparse
from functools import cache

import torch
from safetensors.torch import save_file

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import LoadOptions

GROUP = 128


def words(*shape):
    return torch.empty(shape, dtype=torch.int32).random_(-(2**31), 2**31)


def linear(kind, outputs, inputs):
    scale, groups = inputs**-0.5 / 4.6, inputs // GROUP
    if kind == "dense":
        return {"weight": torch.empty(outputs, inputs).normal_(std=inputs**-0.5).half()}
    if kind == "early":
        scales, zeros = torch.full((outputs, 1), scale), torch.randint(7, 9, (outputs, 1))
        return {"qweight": words(inputs // 8, outputs), "scales": scales, "zeros": zeros * scale}
    # Zero points of 7 and 8, which GPTQ stores less one.
    zeros = (words(groups, outputs // 8) & 0x11111111) + (0x77777777 - (kind != "awq") * 0x11111111)
    tables = {"qzeros": zeros, "scales": torch.full((groups, outputs), scale).half()}
    if kind == "awq":
        return tables | {"qweight": words(inputs, outputs // 8)}
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
    return tables | {"qweight": words(inputs // 8, outputs), "g_idx": (order // GROUP).int()}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("kind", choices=["dense", "early", "act-order", "awq"])
    parser.add_argument("file")
    parser.add_argument("--one-layer", action="store_true")
    arguments = parser.parse_args()
    spec = Checkpoint(LoadOptions(model=arguments.model, random_weights=True), "none").spec
    make = cache(linear) if arguments.one_layer else linear

    tensors = {}
    for name in [spec.embedding] if spec.tied else [spec.embedding, "lm_head.weight"]:
        tensors[name] = linear("dense", spec.vocab_size, spec.hidden_size)["weight"]
    for name, shape in ((t.name, t.shape) for t in spec.tensors() if not t.optional):
        if len(shape) == 1:
            tensors[name] = torch.full(shape, float(name.endswith("weight"))).half()
    for name, shape in spec.matrix_shapes().items():
        if name != spec.lm_head:
            stored = make(arguments.kind, *shape)
            tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in stored.items()}
    (save_file if arguments.file.endswith(".safetensors") else torch.save)(tensors, arguments.file)


if __name__ == "__main__":
    main()
