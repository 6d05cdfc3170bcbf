"""The kind `soft_prompt`: rows that stand where token embeddings would."""
