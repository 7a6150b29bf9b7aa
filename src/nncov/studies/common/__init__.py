"""Holds what several studies share: plans, jobs, the study folder, statistics and figures."""
