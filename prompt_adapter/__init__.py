"""Prompt adapters: soft prompts and prefixes, which take the place of a request's first tokens."""
