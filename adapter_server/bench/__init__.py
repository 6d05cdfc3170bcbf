"""`adapter-server bench`: load for a running server, over HTTP."""
