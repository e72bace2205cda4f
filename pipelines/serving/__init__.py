"""Answers from the right model for each row's date: for a file, or over HTTP."""

MAX_WAITING = 2000
"""How many rows may wait in a server's queue, unless it is given another limit."""
