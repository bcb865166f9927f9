"""Generates workflows, arrivals and training scenarios."""
