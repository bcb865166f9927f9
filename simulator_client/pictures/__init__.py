"""Draws workflows and plans."""
