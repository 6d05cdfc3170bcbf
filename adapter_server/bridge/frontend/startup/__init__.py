"""From flags to a checked engine."""
