"""Keeps what it costs to tokenize and detokenize with the request that asked for it."""
