"""Quicker kernels for a CPU."""
