"""Adds, changes, watches, describes and exports adapters while the server runs."""
