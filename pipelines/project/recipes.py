"""Stages and caches depend on these versions, not on the source. Raise one when new code changes that result."""

RECIPES = {"split": 3, "train": 2, "score": 2, "sweeps": 1}
