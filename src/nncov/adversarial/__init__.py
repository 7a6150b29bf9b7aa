"""Attacks, robustness scores, and the metrics of attacks and defences."""
