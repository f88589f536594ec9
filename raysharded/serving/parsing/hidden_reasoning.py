"""Reasoning in a field that clients send back unread: `signature` or `encrypted_content`.

It proves nothing, and need not: a client may write any reasoning that it likes.
"""

from __future__ import annotations

import base64
from contextlib import suppress
from typing import Any

_OWN = b"raysharded:"


def hide_reasoning(text: str) -> str:
    return base64.b64encode(_OWN + text.encode()).decode()


def reveal_reasoning(field: Any) -> str:
    """Empty for another provider's."""
    with suppress(TypeError, ValueError):
        if (data := base64.b64decode(field)).startswith(_OWN):
            return data.removeprefix(_OWN).decode()
    return ""
