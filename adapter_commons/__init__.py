"""What every adapter family shares: identity, PEFT folders, the store, LRU slots and errors."""
