"""What the server tells of itself: `/status`, its figures and its list of models."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from raysharded.errors import RayShardedError
from raysharded.serving.service import Service


async def status(service: Service) -> dict[str, Any]:
    of_engine = await service.ask_engine("status")
    return {
        "model": service.options.name,
        "replica": service.peers.name,
        "state": _state(service),
        "trouble": service.engine.state.trouble,
        "chat": service.prompts.can_chat,
        "images": _takes_images(service),
    } | of_engine


def _state(service: Service) -> str:
    engine = service.engine.state
    if engine.refuses:
        return "failed" if engine.failed else "outage"
    return "draining" if service.draining else "recovering" if engine.trouble else "ready"


def _takes_images(service: Service) -> bool:
    return not isinstance(service.prompts.images, str)


async def figures(service: Service) -> list[Metric]:
    of_engine, peers = [], service.peers
    with suppress(RayShardedError):
        of_engine = await service.ask_engine("metrics")
    up = bool(of_engine) and not service.engine.state.trouble
    families = [
        GaugeMetricFamily("raysharded_up", "Whether the model is loaded and works", up),
        *of_engine,
        *service.metrics.registry.collect(),
    ]
    labels = {"replica": peers.name} if peers.several else {}
    for family in families:
        family.samples = [s._replace(labels=s.labels | labels) for s in family.samples]
    return families


def describe_model(service: Service, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "raysharded",
        "parent": service.parent(name),
        "max_model_len": service.engine.state.context,
        "images": _takes_images(service),
    }
