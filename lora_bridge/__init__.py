"""LoRAs, embedding tables and classifiers: their checks, conversions and merges."""
