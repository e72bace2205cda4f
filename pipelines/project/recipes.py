"""Stages and caches depend on these versions, not on the source. Raise one when new code changes that result."""

RECIPES = {"split": 1, "train": 1, "score": 1, "sweeps": 1}
