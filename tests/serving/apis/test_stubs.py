"""The shipped stubs against the `.proto`. After changing that, run `protos/generate`."""

from pathlib import Path
from unittest.mock import Mock

import pytest

from raysharded import Sampling

protoc = pytest.importorskip("grpc_tools.protoc")

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet  # noqa: E402

from raysharded.v1 import inference_pb2, inference_pb2_grpc  # noqa: E402


def test_the_messages_match(tmp_path):
    protos, out = Path(__file__).parents[3] / "protos", tmp_path / "set"
    assert protoc.main(["", f"-I{protos}", f"-o{out}", "raysharded/v1/inference.proto"]) == 0
    [compiled] = FileDescriptorSet.FromString(out.read_bytes()).file
    for message in compiled.message_type:
        for each in (message, *message.nested_type):
            for field in each.field:
                field.ClearField("json_name")  # Stubs leave the default out.
    assert compiled == FileDescriptorProto.FromString(inference_pb2.DESCRIPTOR.serialized_pb)


def test_the_methods_match():
    methods, channel, server = (
        inference_pb2.DESCRIPTOR.services_by_name["Inference"].methods,
        Mock(),
        Mock(),
    )
    inference_pb2_grpc.InferenceStub(channel)
    assert [(kind, path) for kind, (path,), _ in channel.method_calls] == [
        (
            f"unary_{'stream' if m.server_streaming else 'unary'}",
            f"/raysharded.v1.Inference/{m.name}",
        )
        for m in methods
    ]
    inference_pb2_grpc.add_InferenceServicer_to_server(Mock(), server)
    assert list(server.add_registered_method_handlers.call_args.args[1]) == [
        m.name for m in methods
    ]


def test_grpc_has_every_sampling_setting():
    assert set(inference_pb2.Sampling.DESCRIPTOR.fields_by_name) == set(Sampling.model_fields)
