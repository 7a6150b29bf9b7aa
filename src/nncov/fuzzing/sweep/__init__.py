"""A sweep measures the task's metric on all inputs under each mutator in turn, at five strengths.

`conditions.py` lists the changes, `scorer.py` judges one model's outputs, and `intervals.py` has the statistics.
`evaluator.py` puts them together for one mutator, and `runner.py` for all. The result is the `Sweep` of `results.py`,
which `gates.py` checks against limits.
"""
