"""Measuring, and the runs and profiles that come of it."""
