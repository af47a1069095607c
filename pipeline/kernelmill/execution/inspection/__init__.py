"""What can be read off a compiled kernel. It runs in the worker, and has no say in a verdict."""
