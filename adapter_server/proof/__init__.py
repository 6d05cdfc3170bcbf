"""Proves a model by comparing a miniature of it with Transformers. Nothing here knows vLLM."""
