"""From a request with a lease to the engine and back, for every front end."""
