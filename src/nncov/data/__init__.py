"""Readers. Each streams its inputs, so memory does not grow with the data."""
