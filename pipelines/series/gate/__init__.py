"""What may be served: a new version against the live one, at first and as rows arrive, and the default sums."""
