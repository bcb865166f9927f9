"""The suites that measure time and memory. Two things that are compared take turns in one run."""
