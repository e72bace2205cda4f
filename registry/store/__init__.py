"""Immutable objects by content hash: in a folder, in S3, and the cache between them."""
