"""The kind `prefix`: keys and values for every layer."""
