"""The process that imports a kernel file, and the judge's handle on it."""
