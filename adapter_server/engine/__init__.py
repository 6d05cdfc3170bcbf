"""The public import path of `AdapterWorker`."""
