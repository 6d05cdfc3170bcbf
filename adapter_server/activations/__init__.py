"""The activations of the first layers, from a pass that stops early and uses no KV cache."""
