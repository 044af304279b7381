"""Places machines instead of pods, on the same engine."""
