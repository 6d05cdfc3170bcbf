"""What a CPU adds to a worker. Nothing else calls the kernels of `adapter_cpu`."""
