"""Compile every launch of a large model's step for a GPU that need not be here.

Prints each kernel's name and shared memory. It is a program because the interpreter, which the
other tests use, replaces the compiler for a whole process.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from raysharded.kernels.cuda import TritonKernels
from raysharded.kernels.interface import GpuTraits, Int8Cache, PreRope, ScoreOptions
from tests.kernels.cases import paged_case, random_update, random_weight


def compile_instead(kernel, *arguments, grid, warmup, **options):
    signature, constants, alignments = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        if torch.is_tensor(value) or (not parameter.do_not_specialize and value % 16 == 0):
            alignments[(index,)] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, alignments)
    compiled = triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), options)
    print(compiled.name, compiled.metadata.shared)


JITFunction.run = compile_instead
cpu, dtype = torch.device("cpu"), torch.bfloat16
kernels = TritonKernels(cpu, GpuTraits(processors=128, shared_memory=99 * 1024), 2**27)
for method, rows in (
    ("int4", 1),
    ("int4", 32),
    ("int4", 64),
    ("nf4", 64),
    ("int8", 64),
    ("nf4", 200),
    ("early", 64),
    ("3bit+order", 64),
):
    kernels.linear(
        torch.zeros(rows, 4096, dtype=dtype), random_weight(method, 128, 4096, 4096, cpu)
    )
for size in (128, 256, 512):
    kernels.attention(*paged_case([(9, 1), (0, 9)], 8, 2, size, dtype, cpu)[:3], 4096)
options = ScoreOptions(1.0, 30.0, torch.zeros(8, dtype=dtype))
queries, dense, batch, _ = paged_case([(9, 1), (0, 9)], 8, 2, 64, dtype, cpu)
kernels.attention(queries, dense, batch, 128, options)
kernels.rotate_heads(queries, queries, queries[:, 0], queries[:, 1])
kernels.store_kv(queries[:, :2], queries[:, 2:4], dense, batch.slot_mapping)
queries, dense, batch, _ = paged_case([(0, 9)], 8, 2, 128, dtype, cpu)
pre_rope = PreRope(torch.zeros(2, 128), torch.ones(128), dense[0, 0].half())
kernels.attention(queries, Int8Cache(dense.char(), dense[..., 0].float(), pre_rope), batch)
x = torch.zeros(200, 512, dtype=dtype)
kernels.add_low_rank(x, x, random_update([1], (512,), 512, dtype, cpu), torch.ones(200).int())
