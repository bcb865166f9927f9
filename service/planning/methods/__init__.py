"""The search methods that need no trained network."""
