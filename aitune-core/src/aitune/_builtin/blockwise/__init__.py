"""Repeated blocks, compiled once each and run on the model's own weights."""
