"""What the log tells of requests and of load."""

import logging

from tests import support
from tests.serving import servers

ASK = {"prompt": [5] * 20, "max_tokens": 4, "ignore_eos": True}


def lines(logged, count):
    """A request is logged after its response is sent."""
    support.wait_until(lambda: len(logged.messages) >= count, 5)
    return logged.messages


def test_each_failure_is_one_line_without_the_key(server, logged):
    logged.set_level(logging.INFO, "raysharded")
    forged = "x\nerror: forged \x1b[2J\u2028"
    assert server.call("/v1/completions", ASK).status == 200
    statuses = [
        server.call("/v1/completions", ASK | {"model": forged + servers.KEY}).status,
        server.call("/v1/completions", ASK | {"top_p": forged}).status,
        server.call(f"/a%0Ab%1B/{servers.KEY}?key={servers.KEY}").status,
        server.call("/status", authorization="Bearer almost").status,
        server.call("/v1/completions").status,
    ]
    assert statuses == [404, 400, 404, 401, 405]
    for status, line in zip(statuses, lines(logged, 5), strict=True):
        assert f"from '127.0.0.1': {status} " in line and line.isprintable()
        assert servers.KEY not in line and "almost" not in line
    assert "POST /v1/completions" in logged.messages[0] and "not served" in logged.messages[0]


def test_an_unknown_field_s_name_is_logged_without_the_key(server, logged):
    assert server.call("/v1/completions", ASK | {f"x\n{servers.KEY}": 1}).status == 200
    assert "unknown field 'x\\n***'" in logged.text


def test_many_unknown_fields_do_not_flood_the_log(server, logged):
    body = ASK | dict.fromkeys(map(str, range(10**5)), 1)
    assert server.call("/v1/completions", body).status == 200
    assert logged.text.count("unknown field") == 32


def test_at_debug_level_a_success_is_logged_too(server, logged):
    logged.set_level(logging.DEBUG, "raysharded.serving")
    server.call("/v1/models")
    assert lines(logged, 1) == ["'GET /v1/models' from '127.0.0.1': 200"]


def test_unknown_routes_are_counted_under_one_label(server):
    before = server.metrics().get("requests_total unknown 404", 0)
    for number in range(30):
        server.call(f"/absent-{number}")
    assert server.metrics().get("requests_total unknown 404") == before + 30
    assert "absent" not in server.call("/metrics").text


def test_load_is_logged_only_while_there_is_some(server, logged, monkeypatch):
    from raysharded.serving.backend import figures

    logged.set_level(logging.INFO, "raysharded")
    now = [0.0]
    monkeypatch.setattr(figures, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    load = figures.LoadLog(server.runtime)
    server.call("/v1/completions", ASK | {"prompt": support.random_prompt(20, 77)})
    server.wait_until_idle()
    for now[0] in (5.0, 10.0, 20.0):
        load.tick()
    assert logged.messages == [
        "Load: 0 running, 0 waiting, 2.0 prompt tokens/s (0% cached), 0.4 generated tokens/s, "
        "KV pool 0% used."
    ]
