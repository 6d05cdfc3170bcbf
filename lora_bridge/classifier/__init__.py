"""The kind `classifier`: the head that a classifier or a reward model has in place of `lm_head`."""
