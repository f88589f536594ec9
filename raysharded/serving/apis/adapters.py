"""`/v1/load_lora_adapter` and `/v1/unload_lora_adapter`, as vLLM spells them."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from raysharded.chat.messages import Json
from raysharded.config import setting_error
from raysharded.serving.api_errors import ApiError
from raysharded.serving.parsing.adapters import LoadRequest, UnloadRequest
from raysharded.serving.service import Service
from raysharded.serving.status import describe_model

_LONGEST_PATH = 4096


def load(request: LoadRequest, service: Service) -> Json:
    root = need_root(service)
    check_name(service, request.lora_name, "lora_name")
    runtime, path = service.working(), _inside(root, request.lora_path)
    service.lora_registry.load(runtime, request.lora_name, str(path))
    return describe_model(service, request.lora_name)


def unload(request: UnloadRequest, service: Service) -> Json:
    service.lora_registry.unload(service.working(), request.lora_name)
    return {"id": request.lora_name, "object": "model", "deleted": True}


def check_name(service: Service, name: str, field: str) -> None:
    if name in service.options.names:
        raise setting_error(field, f"{name!r} is the base model's name.")


def need_root(service: Service) -> Path:
    if (root := service.adapter_root) is None:
        raise ApiError(403, "Adapters cannot be changed: the server has no --adapter-root.")
    return root


def _inside(root: Path, given: str) -> Path:
    """Every failure gets the same message, so that it reveals nothing outside the root."""
    with suppress(OSError, RuntimeError, ValueError):
        if (
            len(given) <= _LONGEST_PATH
            and (path := (root / given).resolve()).is_relative_to(root)
            and path.exists()
        ):
            return path
    raise setting_error("lora_path", f"There is no {given!r:.200} under the --adapter-root.")
