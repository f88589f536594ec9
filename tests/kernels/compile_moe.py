"""The launches of a mixture of experts, for compile_for.py."""

import torch

from raysharded.checkpoint.quantize import Quantization
from raysharded.kernels.moe import Activation, RoutingRule
from raysharded.kernels.quantized import MXFP4, QuantizedWeight

EXPERTS, HIDDEN, DTYPE = 128, 2048, torch.bfloat16


def launch_all(kernels):
    moe, reads = kernels.moe, torch.zeros(EXPERTS + 1, dtype=torch.int64)
    router, correction = torch.empty(EXPERTS, HIDDEN, dtype=DTYPE), torch.empty(EXPERTS)
    shape = (1, 1024, HIDDEN)
    int4 = QuantizedWeight.empty(Quantization("int4", 128).encoding_for(HIDDEN), shape, "cpu")
    mxfp4 = QuantizedWeight.empty(MXFP4, shape, "cpu")
    dense, bias = torch.empty(shape, dtype=DTYPE), torch.empty(shape[:2], dtype=DTYPE)
    for tokens, rule in (
        (8, RoutingRule(EXPERTS, 8)),
        (200, RoutingRule(EXPERTS, 8, "sigmoid", num_groups=8, top_groups=4)),
    ):
        x = torch.empty(tokens, HIDDEN, dtype=DTYPE)
        logits = moe.router_logits(x, router, None)
        tiles, weights = moe.route(logits, rule, correction, None, reads)
        moe.up(x, dense, tiles, None, Activation("gelu_tanh"))
        moe.up(x, int4, tiles, None, Activation("silu"))
    moe.up(x, mxfp4, tiles, bias, Activation("clamped_swiglu", 1.702, 7.0))
    moe.combine(x.repeat(8, 1), weights, x, (x, router[:1]))
