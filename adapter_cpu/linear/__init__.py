"""Matrix products for the base model's weights."""
