"""Finds or builds the image, and works out what a job in it has to see. Imports no torch."""
