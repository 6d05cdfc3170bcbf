"""The tokenizer and the generation settings that a trainer saved beside an adapter."""
