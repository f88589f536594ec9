import random

import gguf
import numpy as np
import pytest
import torch

from raysharded.checkpoint.formats import ggml
from raysharded.kernels.encoding import E2M1, E4M3, Encoding
from raysharded.kernels.quantized import QuantizedWeight
from tests.kernels.cases import FORMATS, encoding_for


@pytest.mark.parametrize("seed", range(40))
def test_packing_loses_nothing_and_takes_the_stated_bytes(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    outputs, inputs, size = rng.randint(1, 20), rng.randint(1, 300), rng.choice([1, 7, 32, 128])
    encoding = Encoding(rng.choice([2, 3, 4, 5, 6, 8]), size, torch.float32, torch.uint8)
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


@pytest.mark.parametrize("kind", ggml.ENCODINGS)
def test_gguf_blocks_have_exactly_the_gguf_package_s_values_in_little_more_room(kind):
    torch.manual_seed(0)
    inputs, size = ggml.BLOCKS[kind]
    blocks = torch.randint(255, (24, 768 // inputs * size), dtype=torch.uint8)
    with np.errstate(all="ignore"):
        expected = torch.tensor(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[kind]))

    weight = QuantizedWeight.pack(ggml.ENCODINGS[kind], *ggml.unpack(kind, blocks))

    finite = expected.isfinite()
    assert finite.float().mean() > 0.7
    assert weight.dequantize()[finite].equal(expected[finite])
    assert weight.take_rows(torch.tensor([5, 2])).unpack().equal(weight.unpack()[[5, 2]])
    held = sum(table.nbytes for table in weight.tensors())
    assert held == weight.encoding.nbytes(24, 768) <= 1.1 * blocks.nbytes


def test_the_codebooks_of_small_floats():
    assert E2M1[:9] == (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0)
    expected = torch.arange(256).byte().view(torch.float8_e4m3fn).float()
    assert torch.tensor(E4M3).where(expected.isfinite(), 0).equal(expected.nan_to_num())


@pytest.mark.parametrize("method", FORMATS)
def test_random_weights_are_centred_and_of_the_size_asked_for(method):
    torch.manual_seed(0)
    weight = QuantizedWeight.empty(encoding_for(method, 128, 512), (2, 64, 512), "cpu")
    values = weight.random(0.02)[1].dequantize()
    assert abs(values.mean()) < 1e-3 and 0.01 < values.std() < 0.04


@pytest.mark.parametrize("method", ["Q4_0", "IQ4_NL", "nf4"])
def test_random_weights_amplify_no_direction(method):
    torch.manual_seed(0)
    weight = QuantizedWeight.empty(encoding_for(method, 0, 2048), (256, 2048), "cpu")
    assert (weight.random(2048**-0.5).dequantize() @ torch.ones(2048)).std() < 1.6
