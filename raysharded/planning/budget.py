"""The defaults that cost memory, and the order in which they give way to the context."""

from __future__ import annotations

from dataclasses import replace

from raysharded.config import LoadOptions
from raysharded.models.spec import ModelSpec
from raysharded.planning.inputs import PlanInputs
from raysharded.planning.memory import PlanBudget, activations_per_token

USEFUL_CONTEXT = 32768
"""What an agent needs."""
RESIDENT_CONTEXT = 8192
ESSENTIAL_CONTEXT = 2048
SPARE_ADAPTERS = 3

_STEP_TOKENS = {"cuda": (2048, 1024, 512, 256), "cpu": (512, 256)}
_OFFLOAD_STEP_TOKENS = (8192, 4096, 2048, 1024, 512, 256)
_ACTIVATION_SHARE = 0.02
_AMPLE_BATCHES = (256, 128, 64)
_GRAPH_TOKENS = 512
_FLAGS = {
    "spare_adapters": "--max-adapters",
    "step_sequences": "--max-batch",
    "step_tokens": "--step-tokens",
}


def useful_context(spec: ModelSpec, options: LoadOptions) -> int:
    return options.max_context or min(spec.context, USEFUL_CONTEXT)


def default_context(roomy: int, frugal: int, useful: int) -> int:
    """From the longest that fits with the defaults, and without. They give way to reach a useful
    context or an essential one, but not for a few tokens more."""
    return useful if frugal >= useful else max(roomy, min(frugal, ESSENTIAL_CONTEXT))


def resident_context(spec: ModelSpec, options: LoadOptions) -> int:
    """A model that holds this much with resident weights does not offload, which is far slower."""
    useful = useful_context(spec, options)
    is_asked = options.max_context or any(options.cpu_memory or ())
    return useful if is_asked else min(useful, RESIDENT_CONTEXT)


def budget_levels(inputs: PlanInputs) -> list[PlanBudget]:
    """From roomy to frugal. What the options state holds on every level."""
    # Long steps prefill faster, but should not crowd out the KV pool.
    affordable = _ACTIVATION_SHARE * min(inputs.budgets) / activations_per_token(inputs.footprint)
    choices = _STEP_TOKENS[inputs.devices[-1].kind]
    tokens = next((count for count in choices if count <= affordable), choices[-1])
    return [
        _level(inputs, tokens, 64, 128, SPARE_ADAPTERS),
        _level(inputs, tokens, 64, 128, 0),
        _level(inputs, tokens, 16, 128, 0),
        _level(inputs, choices[-1], 16, 32, 0),
    ]


def offload_levels(inputs: PlanInputs, context: int) -> list[PlanBudget]:
    """The same for stages that offload. Each step of a prompt streams the absent experts."""
    steps = [min(tokens, max(context, _OFFLOAD_STEP_TOKENS[-1])) for tokens in _OFFLOAD_STEP_TOKENS]
    levels = [_level(inputs, tokens, 16, 128, SPARE_ADAPTERS) for tokens in steps]
    return [*dict.fromkeys([*levels, _level(inputs, steps[-1], 16, 32, 0)])]


def _level(inputs: PlanInputs, tokens: int, batch: int, slab_mib: int, adapters: int) -> PlanBudget:
    options = inputs.options
    batch = options.max_batch or batch
    tokens = options.step_tokens or max(tokens, batch, inputs.least_step)
    return PlanBudget(
        step_tokens=tokens,
        step_sequences=min(batch, tokens),
        slab_bytes=slab_mib * 2**20,
        spare_adapters=adapters if options.stated_adapters is None else options.stated_adapters,
        spare_rank=options.max_lora_rank,
        spare_expert_rank=options.max_expert_lora_rank or 0,
    )


def ample_levels(roomy: PlanBudget, spec: ModelSpec, options: LoadOptions) -> list[PlanBudget]:
    """For GPUs with memory to spare: larger batches, and CUDA graphs for prompts."""
    graph_tokens = min(_GRAPH_TOKENS, roomy.step_tokens) * spec.has_prompt_graphs
    batches = {min(options.max_batch or batch, roomy.step_tokens) for batch in _AMPLE_BATCHES}
    return [
        replace(roomy, step_sequences=batch, graph_tokens=graph_tokens)
        for batch in sorted(batches, reverse=True)
    ]


def flags_for(chosen: PlanBudget, defaults: PlanBudget) -> list[str]:
    changed = (name for name in _FLAGS if getattr(chosen, name) != getattr(defaults, name))
    return [f"{_FLAGS[name]} {getattr(chosen, name)}" for name in changed]
