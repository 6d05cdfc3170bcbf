"""Soft prompts: rows of embeddings that take the place of a request's first tokens."""
