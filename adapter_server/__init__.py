"""An OpenAI-compatible server for many PEFT adapters on one vLLM base model."""
