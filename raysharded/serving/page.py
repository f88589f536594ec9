"""The page at `/`."""

from __future__ import annotations

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

from starlette.responses import HTMLResponse


def response(status: int, headers: dict[str, str]) -> HTMLResponse:
    html, policy = _page()
    return HTMLResponse(html, status, headers | {"Content-Security-Policy": policy})


@cache
def _page() -> tuple[str, str]:
    """With a policy that lets it run its own script and style, and reach this server alone."""
    html = (files(__package__) / "page.html").read_text("utf-8")
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return html, "; ".join(rules)
