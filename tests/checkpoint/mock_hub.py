"""A hub on loopback that logs what it is asked. As on the real one, weights lie on another host."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")
TOKEN = "hf_mock"


class Request(NamedTuple):
    """For a file."""

    host: str
    """`hub` or `storage`"""
    method: str
    file: str
    revision: str
    ranged: bool
    token: str | None
    sent: int
    """Bytes of the file in the answer."""


class MockHub:
    """Serves the folder `root/owner/name` as the repository `owner/name`."""

    def __init__(self, root):
        self.root, self.requests = root, []
        self.commit = "a" * 40
        """What `main` stands for."""
        self.honours_ranges = True
        self.answers_to_cut = 0
        """So many answers to range requests break off halfway."""
        self._servers = [_Server(self, host) for host in ("hub", "storage")]
        self.url, self.storage_url = (f"http://127.0.0.1:{s.server_port}" for s in self._servers)

    def __enter__(self):
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def environment(self, cache):
        """For a process that has yet to start."""
        return {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(cache), "HF_TOKEN": TOKEN}

    @contextmanager
    def client(self, cache, offline=False):
        """Make this process a machine with that cache. The library read its settings at import."""
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HF_TOKEN", TOKEN)
            patch.setattr(constants, "ENDPOINT", self.url)
            patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            patch.setattr(constants, "HF_HUB_CACHE", str(cache))
            patch.setattr(constants, "HF_HUB_OFFLINE", offline)
            patch.setattr(hf_api.api, "endpoint", self.url)
            yield

    def downloads(self):
        """The weight files that were asked for whole, as often as they were."""
        return sorted(r.file for r in self.weight_requests() if r.sent and not r.ranged)

    def weight_requests(self):
        return [request for request in self.requests if request.file.endswith(WEIGHTS)]


def cached_weights(cache):
    return {path.name for path in cache.glob("*/snapshots/**/*") if path.name.endswith(WEIGHTS)}


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, hub, host):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub, self.host = hub, host


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)(/tree/[^/]+/?(.*))?.*", path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if api and (folder := hub.root / api[1]).is_dir():
            content = self._tree(folder, api[3]) if api[2] else {"id": api[1], "sha": hub.commit}
            self._answer(200, {}, json.dumps(content).encode())
        elif file and (hub.root / file[1] / file[3]).is_file():
            self._serve(hub, *file.groups())
        else:
            self._answer(404, {"X-Error-Code": "EntryNotFound" if file else "RepoNotFound"})

    do_HEAD = do_GET

    def _tree(self, folder, under):
        recursive = "recursive=true" in self.path.lower()
        return [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(folder)),
                "size": path.stat().st_size,
                "oid": "0" * 40,
            }
            for path in (folder / under).glob("**/*" if recursive else "*")
        ]

    def _serve(self, hub, repository, revision, file):
        content, host = (hub.root / repository / file).read_bytes(), self.server.host
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        status, size, cut = 200, len(content), False
        headers = {
            "X-Repo-Commit": hub.commit if revision == "main" else revision,
            "ETag": f'"{hashlib.sha256(content).hexdigest()}"',
        }
        if host == "hub" and file.endswith(WEIGHTS):
            location = f"{hub.storage_url}{self.path}"
            status, content = 302, b""
            headers |= {"Location": location, "X-Linked-Size": size}
        elif asked and hub.honours_ranges:
            first = int(asked[1])
            content = content[first : int(asked[2] or size) + 1]
            status, cut = 206 if content else 416, hub.answers_to_cut > 0
            headers["Content-Range"] = f"bytes {first}-{first + len(content) - 1}/{size}"
            hub.answers_to_cut -= cut
        sent, token = len(content) * (self.command == "GET"), self.headers.get("Authorization")
        hub.requests.append(Request(host, self.command, file, revision, bool(asked), token, sent))
        self._answer(status, headers, content, cut)

    def _answer(self, status, headers, content=b"", cut=False):
        with suppress(ConnectionError):  # A client hangs up on more than it asked for.
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content[: len(content) // 2] if cut else content)

    def log_message(self, *_):
        pass
