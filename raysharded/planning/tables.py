"""Whether a GPU stage's lookup tables are held in host memory, or mapped from disk."""

from __future__ import annotations

from dataclasses import replace

from raysharded.errors import InputError
from raysharded.planning.hosts import total_by
from raysharded.planning.inputs import PlanInputs
from raysharded.planning.plan import Plan
from raysharded.terminal import format_bytes


def with_tables_placed(plan: Plan, inputs: PlanInputs) -> Plan:
    """They are mapped where the node has no room for them. Beside offloaded experts, or with
    --cpu-memory, they must also fit the budget."""
    hosts, footprint = inputs.hosts, inputs.footprint
    has_budget = plan.offloads or (any(hosts.stages) and bool(inputs.options.cpu_memory))
    for index, (stage, node) in enumerate(zip(plan.stages, hosts.nodes, strict=True)):
        tables = footprint.on_host(stage.config.layers) * (stage.device.kind == "cuda")
        total = total_by(hosts.nodes, plan.host_needs)[node]
        is_over = stage.host_bytes > hosts.stages[index] or total > hosts.shared[node]
        is_short = total > hosts.available[node] or (has_budget and is_over)
        if tables and is_short and footprint.can_map_tables:
            config, stages = replace(stage.config, maps_tables=True), [*plan.stages]
            stages[index] = replace(stage, config=config, host_bytes=stage.host_bytes - tables)
            plan = replace(plan, stages=stages)
    for node, need in hosts.overdrawn(plan.host_needs).items():
        raise InputError(
            f"The model keeps {format_bytes(need)} with its lookup tables in host memory, and "
            f"{node} has {format_bytes(hosts.available[node])} available. Tables in this format "
            "cannot be mapped from disk."
        )
    return plan
