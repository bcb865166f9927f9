"""Predicts from a team's own history what the service would gain it."""
