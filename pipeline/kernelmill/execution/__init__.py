"""Runs untrusted code: worker processes, the devices that they run on, and what is known of the host."""
