"""The checked files of adapters, on this machine's disk."""
