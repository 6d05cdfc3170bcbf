"""What we patch and use in vLLM, and the check of a release against that. It imports no vLLM."""
