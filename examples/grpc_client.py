"""Stream an answer over gRPC: python examples/grpc_client.py QUESTION [HOST:PORT]"""

import os
import sys

import grpc

from raysharded.v1 import inference_pb2 as pb
from raysharded.v1.inference_pb2_grpc import InferenceStub

question, address = [*sys.argv[1:], "127.0.0.1:9000"][:2]
key = [("authorization", f"Bearer {os.environ.get('RAYSHARDED_API_KEY', '')}")]
request = pb.GenerateRequest(
    messages=[pb.Message(role="user", content=question)],
    sampling=pb.Sampling(max_tokens=32, temperature=0),
)
with grpc.insecure_channel(address) as channel:
    for piece in InferenceStub(channel).GenerateStream(request, metadata=key, timeout=60):
        print(piece.text, end="", flush=True)
print()
