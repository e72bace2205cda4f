"""Measure which weights are best for periods that nobody trained on, for `resolve` to use."""
