"""What is asked of the adapters that read a text and generate none, and what they answer."""
