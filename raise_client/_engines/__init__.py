"""The parts of each engine's adapter that are not public."""
