"""Our own routes, and what happens to a request before any route."""
