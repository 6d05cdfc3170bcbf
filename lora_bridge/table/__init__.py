"""The kind `embedding`: a tuned input embedding table."""
