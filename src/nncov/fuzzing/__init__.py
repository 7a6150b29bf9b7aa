"""Mutates images, texts and table rows in search of inputs that a model fails on.

A seed is an input of the test data, and a mutant is a changed copy of one. `fuzzer.py` runs a whole campaign, and
`search.py` holds the fuzzing loop, so start reading there.
"""
