"""The crowd test: random requests must answer together as they do alone."""
