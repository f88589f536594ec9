"""What `finetune --server` sends, and how it takes answers that are not a server's."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from raysharded.cli import main
from tests.training.reference import random_rows, write_rows


@contextmanager
def answering(status, body=b"", **headers):
    """The URL, and each request's Authorization."""
    keys = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            keys.append(self.headers["Authorization"])
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", keys
        finally:
            server.shutdown()


@pytest.fixture
def finetune(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.delenv("RAYSHARDED_API_KEY", raising=False)
    monkeypatch.delenv("RAYSHARDED_ADMIN_KEY", raising=False)
    data = str(write_rows(tmp_path / "data.jsonl", random_rows(2)))

    def run(url, *flags):
        code = main(["finetune", "--server", url, "--dataset", data, "--name", "a", *flags])
        return code, capsys.readouterr().err

    return run


def test_only_the_named_server_gets_the_key_and_none_gets_the_hub_s_token(finetune):
    with answering(404) as (elsewhere, leaked), answering(307, Location=elsewhere) as (url, sent):
        assert finetune(url, "--api-key", "sesame")[0] == finetune(url)[0] == 2
    assert (sent, leaked) == (["Bearer sesame", None], [None, None])


def test_the_admin_s_key_is_sent_if_there_is_one(finetune, monkeypatch):
    with answering(404) as (url, sent):
        for variable, key in (("API", "user"), ("ADMIN", f"{'a' * 16} {'b' * 16}")):
            monkeypatch.setenv(f"RAYSHARDED_{variable}_KEY", key)
            finetune(url)
        finetune(url, "--api-key", "given")
    assert sent == ["Bearer user", f"Bearer {'a' * 16}", "Bearer given"]


@pytest.mark.parametrize(
    ("status", "body", "headers", "code", "message"),
    [
        (200, b"<html>", {}, 1, "is not JSON"),
        (502, b"<html>", {}, 1, "answers: HTTP 502"),
        (400, b'{"error": {"message": "why"}}', {}, 2, "answers: why"),
        (200, b"{", {"Content-Length": "9"}, 1, "No answer from"),
        (302, b"", {"Location": "/"}, 1, "redirects"),
    ],
    ids=range(5),
)
def test_a_bad_answer_is_one_line(finetune, status, body, headers, code, message):
    with answering(status, body, **headers) as (url, _):
        returned, errors = finetune(url)
    assert returned == code and message in errors and errors.count("\n") == 1


@pytest.mark.parametrize("url", ["ftp://a", "http://", "a:b", "a:0", "a:65536", "http://[::1"])
def test_a_bad_address_is_refused(finetune, url):
    code, errors = finetune(url)
    assert code == 2 and "is no address" in errors
