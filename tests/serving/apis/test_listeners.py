import socket
from contextlib import ExitStack

import pytest

from raysharded import InputError
from raysharded.config import ServeOptions
from raysharded.serving import listeners
from tests import support


@pytest.fixture
def taken():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.fixture
def claims():
    with ExitStack() as stack:
        yield stack


def test_ports_are_claimed_before_anything_listens(claims):
    ports = {"port": support.free_port(), "grpc_port": support.free_port()}
    with ExitStack() as first:
        listeners.claim_ports(ServeOptions(model="m", **ports), first)
        for shared in (False, True):
            with pytest.raises(InputError, match=r"Cannot listen.*in use"):
                listeners.claim_ports(ServeOptions(model="m", **ports), claims, shared)
        assert listeners.claim_ports(ServeOptions(model="m", host="127.0.0.2", **ports), claims)
    assert listeners.claim_ports(ServeOptions(model="m", **ports), claims) == ports["grpc_port"]


def test_a_busy_port_is_refused(taken, claims):
    for name, other in (("port", "grpc_port"), ("grpc_port", "port")):
        options = ServeOptions(model="m", **{name: taken, other: support.free_port()})
        with pytest.raises(InputError, match=f"Cannot listen.*--{name.replace('_', '-')}"):
            listeners.claim_ports(options, claims)


def test_http_goes_on_alone_if_the_default_grpc_port_is_busy(taken, claims, logged):
    options = ServeOptions.model_construct({"port"}, port=support.free_port(), grpc_port=taken)
    assert listeners.claim_ports(options, claims) is None and "gRPC is off" in logged.text


@pytest.mark.parametrize("key", ["", " ", "two words", "sécret", 12345])
def test_a_key_that_could_not_be_sent_is_refused_without_being_shown(key):
    with pytest.raises(InputError, match="api_key") as caught:
        ServeOptions(model="m", api_key=key)
    assert not str(key).strip() or str(key) not in str(caught.value)
