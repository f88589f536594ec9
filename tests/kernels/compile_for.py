"""Compile every launch of a large model's step for a GPU that need not be here.

Its arguments are an architecture and the names of the functions below. It prints each kernel's name
and shared memory. It is a program because the interpreter, which the other tests use, replaces the
compiler for a whole process.
"""

import sys
from dataclasses import replace
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from raysharded.kernels.adamw import AdamWBuffers, AdamWStep
from raysharded.kernels.cuda import TritonKernels
from raysharded.kernels.encoding import MXFP4
from raysharded.kernels.expert_cache import MAX_SLOTS, Access, CacheTables
from raysharded.kernels.gated_delta import DeltaState
from raysharded.kernels.interface import (
    ChosenGroups,
    GpuTraits,
    Int8Cache,
    LatentCache,
    Norm,
    PreRope,
    Sandwich,
    ScoreOptions,
    UpProjection,
)
from raysharded.kernels.moe import Activation, RoutingRule, Tiles
from raysharded.kernels.quantized import QuantizedWeight
from tests.kernels.cases import encoding_for, packing_of, paged_case, random_update, random_weight
from tests.kernels.test_gated_delta import Case


def compile_instead(kernel, *arguments, grid, warmup, **options):
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *description = kernel._pack_args(backend, options, *bind(*arguments, **options))
    compiled = triton.compile(ASTSource(kernel, *description), target, options.__dict__)
    print(compiled.name, compiled.metadata.shared)
    return compiled


def linears(cases=(("int4", 1), ("int4", 32), ("int4", 64), ("nf4", 64), ("early", 64))):
    for method, rows in cases:
        kernels.linear(zeros(rows, 4096), random_weight(method, 128, 4096, 4096, cpu))


def formats():
    tiles = Tiles(*(torch.zeros(n, width).int() for n, width in ((200, 2), (4, 2), (4, 128))), 1)
    for method in ("Q2_K", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS", "IQ2_XS", "IQ3_S", "nvfp4", "fp8"):
        stack = QuantizedWeight.empty(encoding_for(method, 128, 2048), (1, 1024, 2048), cpu)
        kernels.linear(zeros(64, 2048), stack[0])
        kernels.moe.up(zeros(200, 2048), stack, tiles, None, Activation("silu"))


def large_heads():
    for size in (256, 512):
        kernels.attention(*paged_case([(9, 1), (0, 9)], 8, 2, size, dtype, cpu)[:3], 4096)


def llama():
    linears([("int8", 64), ("nf4", 200), ("3bit+order", 64)])
    kernels.attention(*paged_case([(9, 1), (0, 9)], 8, 2, 128, dtype, cpu)[:3], 4096)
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


def gemma4():
    for size, heads, kv_heads, given in ((256, 32, 16, 64), (512, 32, 4, 36), (256, 8, 2, 8)):
        queries, dense, batch, _ = paged_case([(9, 1), (0, 9)], heads, kv_heads, size, dtype, cpu)
        pre_rope = PreRope(torch.zeros(kv_heads, size), torch.ones(size), dense[0, 0].half())
        x, angles = zeros(10, given, size), (torch.zeros(10, size // 2),) * 2
        for cache in (dense, Int8Cache(dense.char(), dense[..., 0].float(), pre_rope)):
            norm = Norm(zeros(2, size), None, 1e-6)
            kernels.norm_rotate_and_store(x, heads, angles, cache, batch.slot_mapping, norm)
            if given > heads:
                kernels.attention(queries, cache, batch, 1024 if size == 256 else None)
            if given == 64:
                both_ways = replace(batch, last_visible=batch.slot_mapping)
                kernels.attention(queries, cache, both_ways, 1024)
    x = zeros(3, 5376)
    kernels.sandwich_norm([x], x, Sandwich(x, 1e-6, before=x))
    kernels.sandwich_norm([x, x], x, Sandwich(x, 1e-6, scale=x))
    kernels.gated_gelu_backward(kernels.gated_gelu(x), x)


def minimax_m2():
    kernels.norm_across_heads(zeros(3, 8192), *(Norm(zeros(n), None, 1e-6) for n in (6144, 1024)))


def mla():
    for heads, nope, value, method, int8, spans in (
        (20, 192, 256, "int4", False, [(9, 1), (0, 9)]),
        (20, 192, 256, "3bit+order", True, [(900, 40)]),
        (128, 128, 128, None, False, [(9, 1), (0, 9)]),
        (128, 128, 128, "int8", False, [(9, 1)] * 70),
    ):
        batch, latents = paged_case(spans, 1, 1, 2, dtype, cpu)[2], zeros(2048, 512)
        scales = torch.zeros(2048) if int8 else None
        cache = LatentCache(latents.char() if int8 else latents, zeros(2048, 64), scales)
        weight = random_weight(method, 128, 64, 512, cpu) if method else zeros(64, 512)
        queries = zeros(len(batch.slot_mapping), heads, nope + 64)
        angles, norm = (torch.zeros(1, 32),) * 2, Norm(zeros(512), None, 1e-6)
        slots = batch.slot_mapping
        kernels.rotate_and_store_latent(queries, zeros(1, 576), angles, cache, slots, norm)
        kernels.latent_attention(queries, cache, batch, UpProjection(weight, nope, value), 0.1)


def moe():
    moe, reads, shape = kernels.moe, torch.zeros(129, dtype=torch.int64), (1, 1024, 2048)
    int4 = QuantizedWeight.empty(encoding_for("int4", 128, 2048), shape, cpu)
    grouped = RoutingRule(128, 8, "sigmoid", num_groups=8, top_groups=4)
    for tokens, rule in ((1, RoutingRule(128, 8)), (128, grouped), (200, grouped)):
        x = zeros(tokens, 2048)
        logits = moe.router_logits(x, zeros(128, 2048), None)
        tiles, weights = moe.route(logits, rule, torch.zeros(128), None, reads)
        moe.up(x, zeros(shape), tiles, None, Activation("gelu_tanh"))
        moe.up(x, int4, tiles, None, Activation("silu"))
    clamped = Activation("clamped_swiglu", 1.702, 7.0)
    moe.up(x, QuantizedWeight.empty(MXFP4, shape, cpu), tiles, zeros(1, 1024), clamped)
    moe.combine(x.repeat(8, 1), weights, x, (x, x[:1]))


def moe_adapters():
    reads, silu = torch.zeros(129, dtype=torch.int64), Activation("silu")
    for tokens, rank, activation in (
        (1, 16, silu),
        (1, 64, None),
        (200, 16, None),
        (200, 64, silu),
    ):
        tiles = kernels.moe.sort(torch.zeros(tokens, 8).int(), reads)
        update, slots = random_update([rank], (1024,), 2048, dtype, cpu), torch.ones(tokens).int()
        out, x = zeros(tokens * 8, 1024), zeros(tokens, 2048)
        kernels.moe.add_low_rank(out, x, update, slots, tiles, activation)


def moe_training():
    training, x, rule = kernels.moe.training, zeros(200, 2048), RoutingRule(128, 8)
    topk_ids, weights = training.choose(logits := torch.zeros(200, 128), rule, None, None)
    training.choose_backward(weights, logits, topk_ids, rule, None)
    tiles = kernels.moe.sort(topk_ids, torch.zeros(129, dtype=torch.int64))
    for method in ("int4", "nf4", "Q6_K", "Q8_0", "Q5_K", "IQ3_S"):
        stack = QuantizedWeight.empty(encoding_for(method, 128, 1024), (1, 2048, 1024), cpu)
        training.linear_backward(x, stack, tiles)
    rows = training.linear_backward(x, zeros(1, 2048, 1024), tiles)
    for rank in (16, 256):
        shrunk = training.product(x, zeros(1, rank, 2048).mT, tiles, 1)
        training.product(shrunk, zeros(1, 1024, rank).mT, tiles, 1, rows)
        training.add_outer(torch.zeros(1, 2048, rank), x, shrunk, tiles, 1)
    for activation in (Activation("gelu_tanh"), Activation("clamped_swiglu", 1.702, 7.0)):
        activated = training.activate(rows, activation)
        training.activate_backward(activated, rows, weights.flatten(), activation)
    kernels.adamw(AdamWBuffers(*torch.zeros(4, 64), zeros(64)), AdamWStep.of(1, 1, 0, 1))


def gated_delta():
    case = Case(16, 48, 128, 128, dtype, cpu)
    case.run(kernels, [(0, 0, case.tokens(1), 0), (1, 0, case.tokens(70), 0)], 1)
    kernels.accept_delta_drafts(DeltaState(*case.stacks), zeros(1, 2, dtype=torch.int32))


def packed():
    case, packing = Case(16, 48, 128, 128, dtype, cpu), packing_of([70], cpu)
    qkvz, ba = case.tokens(70).requires_grad_().tensor_split([-96], 1)
    kernels.packed_gated_delta(qkvz, ba, case.weights, packing).sum().backward()
    for size, value_size in ((64, 64), (128, 128), (192, 128), (256, 256), (512, 512)):
        keys, values = zeros(70, 4, size, requires_grad=True), zeros(70, 4, value_size)
        keys = kernels.norm_heads(keys, 2, Norm(zeros(2, size), None, 1e-6), size == 256)
        kernels.packed_attention(keys, keys, values, packing, None).sum().backward()
        if size == 256:
            sparse = packing._replace(chosen=ChosenGroups(zeros(70, 18, dtype=torch.bool), 4))
            kernels.packed_attention(
                values, values, values.requires_grad_(), sparse, None
            ).sum().backward()


def expert_cache():
    records, wanted = torch.zeros(1, 2**15, dtype=torch.uint8), torch.zeros(8, 2).int()
    for slots in (600, MAX_SLOTS):
        tables = CacheTables.empty(slots, 60, 512, cpu)
        kernels.look_up_experts(tables, 1, wanted, Access.DECODE, 1)
    kernels.fetch_experts(records, records, tables.misses[1], beside_others=False)


def qwen4():
    for spans in ([(9, 1)], [(0, 9)]):
        batch, cache = paged_case(spans, 1, 1, 2, dtype, cpu)[2], zeros(8, 256)
        queries, norm = (
            zeros(len(batch.slot_mapping), 16, 256),
            Norm(torch.zeros(2, 256), None, 1e-6),
        )
        angles = (torch.zeros(2, 128),) * 2
        kernels.store_index_keys(queries, cache, angles, norm, cache, batch.slot_mapping, 4)
        kernels.select_groups(queries, cache, batch, 4, 512)
    x = zeros(3, 8192)
    kernels.mix_streams(*kernels.inject_and_norm(x, x, x, torch.zeros(4, 2048), 1e-6), 4)


JITFunction.run = compile_instead
cpu, dtype = torch.device("cpu"), torch.bfloat16
zeros = partial(torch.zeros, dtype=dtype)
kernels = TritonKernels(cpu, GpuTraits(128, (227 if sys.argv[1] == "90" else 99) * 1024), 2**27)
for name in sys.argv[2:] or ["llama"]:
    globals()[name]()
