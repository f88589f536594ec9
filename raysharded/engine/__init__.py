"""Continuous batching over a pipeline of stages."""
