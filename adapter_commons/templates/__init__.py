"""The chat templates that come with adapters."""
