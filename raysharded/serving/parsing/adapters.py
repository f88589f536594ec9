"""Requests to load and unload adapters, as vLLM spells them."""

from __future__ import annotations

from raysharded.config import AdapterName, Location
from raysharded.config.bodies import Body
from raysharded.serving.parsing.bodies import Models, parse_object


class LoadRequest(Body):
    lora_name: AdapterName
    lora_path: Location


class UnloadRequest(Body):
    lora_name: AdapterName
    lora_path: Location | None = None


def load(_: Models, body: bytes) -> LoadRequest:
    return LoadRequest(**parse_object(body))


def unload(_: Models, body: bytes) -> UnloadRequest:
    return UnloadRequest(**parse_object(body))
