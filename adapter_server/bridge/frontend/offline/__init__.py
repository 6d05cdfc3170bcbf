"""What the Python API needs of vLLM."""
