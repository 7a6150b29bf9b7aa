"""Choosing inputs: which to label first, and which to keep."""
