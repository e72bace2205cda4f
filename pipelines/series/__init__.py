"""Keeping a series fresh: its journal and rows, the checks before and after training, and an owner's commands."""
