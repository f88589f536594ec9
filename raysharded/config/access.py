"""The settings that say who may use a server: API keys and web origins."""

from __future__ import annotations

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from raysharded.config.schema import setting_error

KEY_VARIABLE = "RAYSHARDED_API_KEY"
ADMIN_KEY_VARIABLE = "RAYSHARDED_ADMIN_KEY"
KEY_VARIABLES = {"api_key": KEY_VARIABLE, "admin_key": ADMIN_KEY_VARIABLE}
ANY_ORIGIN = "*"

_SHORTEST_LISTED_KEY = 16
_ORIGIN = re.compile(
    r"([a-z][a-z\d+.-]*)://([\w.-]+|\[[\da-f:]+\])(?::([1-9]\d{0,4}))?/?", re.ASCII
)
_DEFAULT_PORTS = {"http": "80", "https": "443"}


def to_key(value: Any) -> str:
    """Errors must not quote it. A file that holds a secret often ends with a newline."""
    if not isinstance(value, str):
        raise ValueError("must be text; in YAML, put it in quotes")
    if not re.fullmatch(r"[!-~]+", key := value.strip()):
        raise ValueError("is empty, or not ASCII without spaces")
    return key


def _to_keys(value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    keys = value if isinstance(value, list | tuple) else [value]
    if not keys:
        raise ValueError("is an empty list; leave it out to have no such key")
    return tuple(map(to_key, keys))


def keys_in_environment(setting: str) -> tuple[str, ...] | None:
    """White space separates them, since a key may hold any other character."""
    variable = KEY_VARIABLES[setting]
    if (text := os.environ.get(variable)) is None:
        return None
    keys = text.split() or [text]
    try:
        # Otherwise each word of a passphrase, or of "Bearer KEY", would open the server.
        if len(keys) > 1 and min(map(len, keys)) < _SHORTEST_LISTED_KEY:
            raise ValueError(
                "has white space, which separates keys; each of several keys needs at least "
                f"{_SHORTEST_LISTED_KEY} characters"
            )
        return _to_keys(keys)
    except ValueError as error:
        raise setting_error(setting, f"{setting}: {variable} {error}") from None


def _to_origin(text: str) -> str:
    """As a browser spells it in the Origin header."""
    if text == ANY_ORIGIN:
        return text
    match = _ORIGIN.fullmatch(text.lower())
    if not match or int(match[3] or 0) >= 2**16:
        raise ValueError(
            f"{text!r:.100} is not an origin. Write a scheme, a host in ASCII and perhaps a port, "
            "without a path or a wildcard, like https://chat.example.com or http://localhost:3000"
        )
    scheme, host, port = match.groups()
    return f"{scheme}://{host}" + ("" if port in (None, _DEFAULT_PORTS.get(scheme)) else f":{port}")


Keys = Annotated[tuple[str, ...] | None, BeforeValidator(_to_keys)]
Origin = Annotated[str, AfterValidator(_to_origin)]
