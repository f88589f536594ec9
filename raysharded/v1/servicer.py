"""Register `raysharded.v1.Inference` with Serve's proxy, so that requests pass it undecoded.

Decoding takes up to twenty times a message's size, and would come before the key is checked.
"""

from __future__ import annotations

from typing import Any

import grpc

from raysharded.cluster.ray_internals import cancel_abandoned_grpc_calls
from raysharded.v1 import inference_pb2


def add_to_server(servicer: Any, server: Any) -> None:
    cancel_abandoned_grpc_calls()
    service = inference_pb2.DESCRIPTOR.services_by_name["Inference"]
    kinds = {False: grpc.unary_unary_rpc_method_handler, True: grpc.unary_stream_rpc_method_handler}
    handlers = {
        m.name: kinds[m.server_streaming](getattr(servicer, m.name)) for m in service.methods
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(service.full_name, handlers)]
    )
