"""Which web pages may use a server, and who may use one that has no key.

A server without a key trusts whoever can reach it. A browser lends that reach to every page that it
opens, and on a shared cluster Serve's gRPC port listens on every interface whatever the host is.
"""

from __future__ import annotations

import logging
import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import unquote, urlsplit

from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request

from raysharded.config import ADMIN_KEY_VARIABLE, ANY_ORIGIN, KEY_VARIABLE, ServeOptions
from raysharded.serving.api_errors import ApiError

log = logging.getLogger(__name__)

# No public DNS server answers for these, so no site can point one at this machine.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


def cors(options: ServeOptions) -> list[Middleware]:
    """It answers preflights, which carry no key, and marks every other answer."""
    middleware = Middleware(
        CORSMiddleware,
        allow_origins=options.cors_origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),  # Each client library sends its own.
        allow_private_network=True,
        expose_headers=("Retry-After",),
    )
    return [middleware] if options.cors_origins else []


def check_browser(options: ServeOptions, http: Request) -> None:
    """Refuse what a page of another site sends, directly or by DNS rebinding."""
    host, origin, site = map(http.headers.get, ("host", "origin", "sec-fetch-site"))
    allowed = {_hostname(name) for name in options.allowed_hosts}
    # A page cannot make a browser send the key, so a server that has one needs neither check.
    if not options.all_keys and host:
        interface, _ = http.scope.get("server") or ("", 0)
        if allowed or is_loopback(interface):
            _check_host(host, allowed | {options.host.lower()})
    if origin and (_hostname(origin) in allowed or {origin, ANY_ORIGIN} & {*options.cors_origins}):
        return
    # Over plain HTTP a browser sends Sec-Fetch-Site to localhost alone, but Origin to every host.
    foreign = origin and site not in ("same-origin", "none") and not _is_same(origin, host or "")
    if (foreign and not options.all_keys) or (http.method == "POST" and site == "cross-site"):
        raise ApiError(
            403,
            f"Pages of other sites may not use this server. If {origin or 'that site'!r:.100} is "
            "yours, name it in --cors-origins or, if it is a reverse proxy, in --allowed-hosts.",
            "forbidden_origin",
        )


def check_grpc_peer(options: ServeOptions, peer: str) -> None:
    """`peer` is as gRPC spells it, such as `ipv6:%5B::1%5D:40000`."""
    if options.all_keys or not is_loopback(options.host):
        return
    if not is_loopback(_hostname(unquote(peer).partition(":")[2])):
        raise ApiError(
            403,
            f"This server has no key and its host is {options.host}, so it answers only on "
            f"loopback. Its operator can set {KEY_VARIABLE}, or another host.",
        )


def warn_if_open(options: ServeOptions) -> None:
    if not options.all_keys and not is_loopback(options.host):
        remedy = f"Set --api-key or {KEY_VARIABLE}."
        log.warning("Anyone who can reach %s can use this server. %s", options.host, remedy)


def warn_if_no_admin(options: ServeOptions) -> None:
    if options.adapter_root and options.all_keys and not options.admin_keys:
        log.warning(
            "There are several API keys and no admin key, so nobody can train, load or unload "
            "adapters. Set --admin-key or %s.",
            ADMIN_KEY_VARIABLE,
        )


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _check_host(host: str, allowed: set[str]) -> None:
    """Rebinding needs a name whose DNS the attacker runs, so any IP address is safe."""
    name = _hostname(host)
    known = {*allowed, *_LOCAL_NAMES, socket.gethostname().lower()}
    if not (name in known or name.endswith(".localhost") or _address(name)):
        raise ApiError(
            403,
            f"This server has no key, and does not answer to the name {host!r:.100}. Name it in "
            f"--allowed-hosts, or set {KEY_VARIABLE}.",
            "forbidden_host",
        )


def _is_same(origin: str, host: str) -> bool:
    """Both come from the browser, which leaves a default port out of each."""
    return origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")


def _hostname(where: str) -> str:
    """The host name in `NAME`, `NAME:PORT` or a URL. Any other text is returned as it is."""
    with suppress(ValueError):
        return (urlsplit(where if "://" in where else f"//{where}").hostname or where).rstrip(".")
    return where


def _address(host: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        address = ip_address(host)
        return getattr(address, "ipv4_mapped", None) or address
    return None
