"""Child processes that start in milliseconds, from a fork server that has already imported torch."""
