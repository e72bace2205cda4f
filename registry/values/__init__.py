"""Immutable, validated values, and the JSON documents that store them."""
