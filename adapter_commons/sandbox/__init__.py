"""Processes with limited time and memory, for chat templates, grammars and tokenizers."""
