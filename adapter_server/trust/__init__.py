"""`check` and `verify`: whether an adapter fits, and whether a server answers as PEFT does."""
