"""Runs a list of stages, from one product to a whole decoder, in one native call."""
