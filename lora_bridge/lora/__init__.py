"""The kind `lora`: LoRA, and every type that has an exact form as one."""
