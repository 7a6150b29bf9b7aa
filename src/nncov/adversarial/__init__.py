"""Attacks a classifier, estimates its robustness, and judges a defence.

Each command has one module: `evaluation` for `attack`, `robustness_estimates` for `robustness`, and `defence_metrics`
for `defence`. They read the data through `inputs`, and see the model as the differentiable function that `gradients`
makes of it. An attack only proposes inputs. `evaluation` clips and rounds them, predicts again, and asks the task.
"""
