"""Holds what fuzzing and attacks share: oracles, the findings folder, and the replay of stored findings."""
