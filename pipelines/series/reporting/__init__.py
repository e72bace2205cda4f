"""What an owner is told: a call's summary, the log, the status, and their pages."""
