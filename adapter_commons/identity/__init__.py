"""What an adapter is, what it may be called, and the base model that it must fit."""
