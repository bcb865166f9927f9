"""RAISE: the actors, the critics and their vote."""
