"""The client of a running server, and the subcommands on it. They import neither torch nor vLLM."""
