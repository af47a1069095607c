"""The statistics of samples, the device's ceilings, and ranking by what was measured."""
