"""`adapter-server demo` and the adapters that it serves."""
