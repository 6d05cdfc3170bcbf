"""The kind `embedder`: the pooling that makes a vector of the hidden states of a text."""
