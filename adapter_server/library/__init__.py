"""The Python API. Import its names from `adapter_server`."""
