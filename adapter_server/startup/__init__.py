"""Our flags, and the adapters that they declare."""
