"""Adds each token's own LoRA to the output of a layer."""
