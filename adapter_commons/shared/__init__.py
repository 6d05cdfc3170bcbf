"""A store that a fleet shares: the catalog in PostgreSQL, and the files in a bucket."""
