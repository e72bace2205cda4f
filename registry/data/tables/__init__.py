"""Tables as people keep them, read and written a row at a time."""
