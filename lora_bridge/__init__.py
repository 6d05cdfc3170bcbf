"""LoRA and embedding tables: checks, conversions and merges, and the CPU kernel."""
