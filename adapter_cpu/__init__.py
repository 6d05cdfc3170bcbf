"""Kernels for x86 CPUs. They know nothing of vLLM, the catalog or HTTP."""
