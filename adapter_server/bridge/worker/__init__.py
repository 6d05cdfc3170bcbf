"""What runs in each worker, beside the model."""
