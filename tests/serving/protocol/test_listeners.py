import socket

import pytest

from raysharded import InputError
from raysharded.config import ServeOptions
from raysharded.serving import listeners
from tests import support


@pytest.fixture
def taken():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def test_a_busy_port_is_refused(taken):
    for name, other in (("port", "grpc_port"), ("grpc_port", "port")):
        options = ServeOptions(model="m", **{name: taken, other: support.free_port()})
        with pytest.raises(InputError, match=f"Cannot listen.*--{name.replace('_', '-')}"):
            listeners.check_ports(options)


def test_http_goes_on_alone_if_the_default_grpc_port_is_busy(taken, logged):
    options = ServeOptions.model_construct({"port"}, port=support.free_port(), grpc_port=taken)
    assert listeners.check_ports(options) is None and "gRPC is off" in logged.text


@pytest.mark.parametrize("key", ["", " ", "two words", "sécret", 12345])
def test_a_key_that_could_not_be_sent_is_refused_without_being_shown(key):
    with pytest.raises(InputError, match="api_key") as caught:
        ServeOptions(model="m", api_key=key)
    assert not str(key).strip() or str(key) not in str(caught.value)
