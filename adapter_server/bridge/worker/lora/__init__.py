"""Joins our LoRAs to vLLM's LoRA layers and slots."""
