"""The subcommands that talk to a running server. They import neither torch nor vLLM."""
