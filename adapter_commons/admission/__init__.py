"""How much room adapters have, and whose turn it is."""
