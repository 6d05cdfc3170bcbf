"""This replica's copy of the catalog's names and keys, and what keeps it up to date."""
