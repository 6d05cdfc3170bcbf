"""What runs in the engine's process, beside vLLM's scheduler."""
