"""Tries each grammar in a sandbox, before any library in the server gets to see it."""
