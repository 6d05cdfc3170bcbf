"""The two ends of vLLM's engine: the client in the API process, and the worker."""
