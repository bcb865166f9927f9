"""The numbers and graphs that models read for a placement decision."""
