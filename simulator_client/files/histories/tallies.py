"""Turns a reader's counts into a history's notes."""

from collections import Counter

from simulator_client.files.histories.history import History


def add_notes(history: History, counts: Counter[str]) -> None:
    """Note each count. Its phrase begins with the noun that is counted: "task left out"."""
    for phrase, count in counts.items():
        history.note(count, *phrase.split(" ", 1))
