"""Finds the ops that a script spends its time on, and brings them into the workspace."""
