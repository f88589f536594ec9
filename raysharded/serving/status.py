"""What the server tells of itself: `/status`, its figures and its list of models."""

from __future__ import annotations

from typing import Any

from prometheus_client import Metric

from raysharded.engine.core import Engine
from raysharded.serving.service import Service


def status(service: Service) -> dict[str, Any]:
    runtime = service.loaded()
    engine, pool = runtime.engine, runtime.engine.scheduler.cache
    executor, _, plan = engine.active
    loads = [engine.loads[stage] for stage in range(len(plan.stages))]
    stages = [
        {
            "layers": [stage.config.layers.start, stage.config.layers.stop],
            "device": worker.device,
            "device_name": worker.info.name,
            "node": worker.node,
            "pid": worker.pid,
            "busy_share": load.busy_share,
            "memory": {
                "used_bytes": load.memory_bytes,
                "weight_bytes": stage.weight_bytes,
                "kv_bytes": stage.kv_bytes,
                "peak_bytes": stage.peak_bytes,
                "budget_bytes": stage.budget_bytes,
            },
        }
        for stage, worker, load in zip(plan.stages, executor.worker_infos, loads, strict=True)
    ]
    return {
        "model": service.options.name,
        "replica": service.peers.name,
        "state": _state(service, engine),
        "trouble": engine.trouble,
        "weights": plan.storage.label,
        "max_context": plan.limits.context,
        "chat": runtime.prompts.can_chat,
        "images": _takes_images(service),
        "adapters": runtime.adapters.names,
        "stages": stages,
        "running": len(engine.scheduler.running),
        "waiting": engine.waiting,
        "kv_blocks_used": pool.used,
        "kv_blocks_cached": pool.cached,
        "kv_blocks_total": pool.size,
    }


def _state(service: Service, engine: Engine) -> str:
    if engine.failure or engine.outage:
        return "failed" if engine.failure else "outage"
    return "draining" if service.draining else "recovering" if engine.trouble else "ready"


def _takes_images(service: Service) -> bool:
    return not isinstance(service.loaded().prompts.images, str)


def figures(service: Service) -> list[Metric]:
    peers = service.peers
    return service.metrics.collect({"replica": peers.name} if peers.several else {})


def describe_model(service: Service, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "raysharded",
        "parent": service.parent(name),
        "max_model_len": service.loaded().plan.limits.context,
        "images": _takes_images(service),
    }
