"""Answers from the right model for each row's date: for a file, or over HTTP."""
