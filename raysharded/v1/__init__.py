"""gRPC stubs, which `protos/generate` makes from `protos/raysharded/v1/inference.proto`."""
