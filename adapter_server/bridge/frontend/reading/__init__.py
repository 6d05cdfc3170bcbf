"""Runs the adapters that read a text and generate none: classifiers, rerankers and embedders."""
