"""Reads machine files, for adapters and the command line, whose other readers build on it."""
