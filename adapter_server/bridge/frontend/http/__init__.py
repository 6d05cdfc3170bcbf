"""vLLM's HTTP application, taught to serve adapters."""
