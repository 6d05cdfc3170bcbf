"""What every adapter family shares: identity, sources, PEFT folders, the store and its catalog."""
