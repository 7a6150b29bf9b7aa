"""Measures whatever the user's own code sends through a model."""
