import random

import pytest
import torch

from raysharded.kernels.quantized import Encoding, QuantizedWeight


@pytest.mark.parametrize("seed", range(40))
def test_packing_loses_nothing_and_takes_the_stated_bytes(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    outputs, inputs, size = rng.randint(1, 20), rng.randint(1, 300), rng.choice([1, 7, 32, 128])
    encoding = Encoding(rng.choice([2, 3, 4, 8]), size, torch.float32, torch.uint8)
    codes = torch.randint(2**encoding.bits, (outputs, inputs), dtype=torch.uint8)
    scales = torch.rand(outputs, -(-inputs // size))
    zeros = torch.randint(2**encoding.bits, scales.shape)

    weight = QuantizedWeight.pack(encoding, codes, scales, zeros)

    group = torch.arange(inputs) // size
    expected = (codes.float() - zeros[:, group]) * scales[:, group]
    assert weight.unpack().equal(codes)
    assert weight.dequantize().equal(expected)
    assert weight.rows(outputs // 2, outputs).dequantize().equal(expected[outputs // 2 :])
    assert sum(tensor.nbytes for tensor in weight.tensors()) == encoding.nbytes(outputs, inputs)
