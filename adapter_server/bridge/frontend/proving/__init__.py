"""Serves a model's miniature, and has `adapter_server.proof` compare it with Transformers."""
