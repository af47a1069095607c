"""The right answer: the reference, run in float64."""
