"""Adapters while the server runs: changes, leases, residency, use and the watched folder."""
