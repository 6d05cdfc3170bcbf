"""What runs inside the engine: our worker, and its hooks into the runner and the layers."""
