"""LoRA: checks files before vLLM sees them, and supplies the CPU kernel."""
