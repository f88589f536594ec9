"""A step of AdamW. Unlike PyTorch's, it takes no memory: the gradient serves as scratch."""

import torch

from raysharded.kernels.adamw import BETAS, EPSILON, AdamWBuffers, AdamWStep


def adamw(buffers: AdamWBuffers, step: AdamWStep) -> None:
    weights, gradients, first, second, rounded = buffers
    first.lerp_(gradients.mul_(step.gradient_factor), 1 - BETAS[0])
    second.mul_(BETAS[1]).addcmul_(gradients, gradients, value=1 - BETAS[1])
    spread = torch.sqrt(second, out=gradients).div_(step.root_bias).add_(EPSILON)
    rounded.copy_(weights.mul_(step.weight_factor).addcdiv_(first, spread, value=-step.size))
    gradients.zero_()
