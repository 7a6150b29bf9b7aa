"""Runs the papers' experiments, the audit of criteria, and correlations in any table.

`depth`, `diversity`, `faults`, `fuzzing` and `correlation` are the studies of `nncov study`. `registry` lists them,
and `runner` runs one. `audit` and `correlate` serve the commands of those names. `common` holds what they share.
"""
