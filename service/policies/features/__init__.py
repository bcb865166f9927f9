"""Turns a placement decision into the numbers and graphs that models read."""
