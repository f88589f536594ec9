import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

proxy = pytest.importorskip("ray.serve._private.proxy")

from ray.serve.handle import DeploymentResponseGenerator  # noqa: E402

from raysharded.v1.servicer import add_to_server  # noqa: E402


@pytest.mark.parametrize("leaves", [True, False])
def test_an_rpc_that_ends_between_two_messages_cancels_the_replica_s_call(monkeypatch, leaves):
    # To undo the patch afterwards.
    monkeypatch.setattr(proxy, "ProxyResponseGenerator", proxy.ProxyResponseGenerator)
    add_to_server(Mock(), Mock())
    response = Mock(DeploymentResponseGenerator)
    response.__anext__ = AsyncMock(side_effect=[b"a", b"b", StopAsyncIteration])

    async def rpc():
        async for _ in proxy.ProxyResponseGenerator(response):
            if leaves:
                return

    asyncio.run(rpc())
    assert response.cancel.call_count == leaves
