"""What the kinds share in a worker. It needs only torch."""
