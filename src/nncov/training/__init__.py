"""Trains the classifiers and generators that studies and defences need.

`trainer` reads the options, `training_set` holds the data, `objectives` says what is minimised, and `loop` runs AdamW.
"""
