"""Whose API key a request has, and what that key may do."""

from __future__ import annotations

import hmac
from collections.abc import Mapping
from hashlib import sha256

from raysharded.config import ADMIN_KEY_VARIABLE, ServeOptions
from raysharded.serving.api_errors import ApiError


def authorize(options: ServeOptions, headers: Mapping[str, str], admin: bool = False) -> str:
    """The request's tenant: a digest of its key, or "" on a server without keys. `headers` are
    HTTP's or gRPC's metadata, and `admin` is whether the request needs an admin's key."""
    if not options.all_keys:
        return ""
    scheme, _, token = headers.get("authorization", "").strip().partition(" ")
    # Claude Code may send both headers, one of them with a placeholder.
    offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    for tenant in (_digest(key.strip()) for key in offered):
        if _is_among(tenant, options.all_keys):
            if admin and not _is_among(tenant, options.admin_keys):
                raise _not_admin(options)
            return tenant
    raise ApiError(
        401,
        "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or as "
        "'x-api-key: KEY'.",
        "invalid_api_key",
    )


def _digest(key: str) -> str:
    return sha256(key.encode(errors="backslashreplace")).hexdigest()


def _is_among(digest: str, keys: tuple[str, ...]) -> bool:
    """Compares digests, and all of them, so that the time tells no key's length or place."""
    return sum(hmac.compare_digest(digest, _digest(key)) for key in keys) > 0


def _not_admin(options: ServeOptions) -> ApiError:
    remedy = f"this server has none. Its operator can set {ADMIN_KEY_VARIABLE}"
    return ApiError(
        403,
        "Fine-tuning jobs, and loading and unloading adapters, need an admin key, and "
        f"{'this key is not one' if options.admin_keys else remedy}.",
        "admin_key_required",
    )
