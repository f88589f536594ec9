"""The page at `/`."""

from __future__ import annotations

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

from starlette.responses import HTMLResponse

_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)
_REFERENCES = {
    "style": r'<link rel="stylesheet" href="(.+?)">',
    "script": r'<script src="(.+?)"></script>',
}


def response(status: int, headers: dict[str, str]) -> HTMLResponse:
    html, policy = _page()
    return HTMLResponse(html, status, headers | {"Content-Security-Policy": policy})


@cache
def _page() -> tuple[str, str]:
    """With a policy that lets it run its own scripts and style, and reach this server alone.
    They are inlined, because a browser would ask for them without the API key."""
    html, policy = _read("page.html"), _POLICY
    for tag, pattern in _REFERENCES.items():
        policy += f"; {tag}-src"
        for reference in re.finditer(pattern, html):
            source = _read(reference[1])
            html = html.replace(reference[0], f"<{tag}>{source}</{tag}>")
            digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
            policy += f" 'sha256-{digest}'"
    return html, policy


def _read(name: str) -> str:
    return (files(__package__) / name).read_text("utf-8")
