"""Which cases a validation tries: their sizes, layouts and values."""
