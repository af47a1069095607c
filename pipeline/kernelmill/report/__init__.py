"""Turns the records that exist into the op logs, the summary and the terminal's table. Imports no torch."""
