"""A task says what a model's output means. Nothing else defines a prediction or a failure.

To add a task, write a subclass of `Task` in a file of its own, and list it in `registry.py`.
"""
