"""For the V1 model runner, which a CPU uses up to vLLM 0.33."""
