"""The durable record of names and their numbered versions."""
