"""`adapter-server run-batch`: a file of requests in, and a file of replies out."""
