"""Checkpoints and adapters in: read, checked, and given their ids."""
