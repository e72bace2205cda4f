"""What an owner asks of a series. Each enters something in the journal and lets it settle, or only reads."""
