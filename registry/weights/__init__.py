"""Checkpoints and adapters in, merged tensors out. Nothing here knows of time."""
